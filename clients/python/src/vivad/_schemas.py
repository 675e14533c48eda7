"""Schemas, tools, and the annotations that bind a field to a source text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, GetJsonSchemaHandler

Schema = type[BaseModel] | Mapping[str, Any]


def as_json(schema: Schema) -> str:
    return json.dumps(schema.model_json_schema() if isinstance(schema, type) else dict(schema), ensure_ascii=False)


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. `parameters` is a Pydantic model or a JSON Schema."""

    name: str
    description: str
    parameters: Schema


class _Binding:
    _keyword: ClassVar[str]

    def __init__(self, source: str, /, *others: str) -> None:
        self._keywords: dict[str, object] = {self._keyword: [source, *others] if others else source}

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), **self._keywords}


class Quote(_Binding):
    """`Annotated[str, Quote("resume")]` is a run of whole words from one of the named `sources`.

    With `unit="sentence"` it is whole sentences or list items, so a `max_length` must leave room for one.
    """

    _keyword = "x-quote-from"

    def __init__(self, source: str, /, *others: str, unit: Literal["word", "sentence"] = "word") -> None:
        super().__init__(source, *others)
        if unit != "word":
            self._keywords["x-quote-unit"] = unit


class Number(_Binding):
    """`Annotated[int | None, Number("resume")]` is a number that one of the named `sources` states, or None.

    With `unit=10_000`, "4,500만원" gives 4500.
    """

    _keyword = "x-number-from"

    def __init__(self, source: str, /, *others: str, unit: int = 1) -> None:
        super().__init__(source, *others)
        if unit != 1:
            self._keywords["x-number-unit"] = unit
