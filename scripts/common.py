"""What the scripts that write the tests' inputs and expected values share."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"


def data() -> Path:
    return Path(os.environ["VIVAD_TEST_DATA"])


def rounded(values: Any) -> Any:
    return np.round(np.asarray(values, dtype=np.float64), 5).tolist()


def save(name: str, value: Any) -> None:
    path = FIXTURES / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def ffmpeg(*arguments: str | Path, stdin: bytes | None = None) -> bytes:
    return subprocess.check_output(["ffmpeg", "-v", "error", "-y", *arguments], input=stdin)


def samples(path: Path) -> NDArray[np.float32]:
    """Mono at 16 kHz, with the channels averaged."""
    raw = ffmpeg("-i", path, "-af", "aresample=16000:rematrix_maxval=1", "-ac", "1", "-f", "f32le", "-")
    return np.frombuffer(raw, dtype=np.float32)


def clips() -> list[tuple[str, str, str]]:
    """Each test recording's name, language and published text."""
    audio = data() / "audio"
    listed = json.loads((audio / "transcripts.json").read_text())
    rows = [line.split("\t") for line in (audio / "ko/transcripts.tsv").read_text().splitlines()[1:]]
    named = [(name, clip["language"], clip["text"]) for name, clip in listed.items()]
    return named + [(f"ko/{name}", "ko", text) for name, text in rows]
