"""Compiles vivad.proto whenever the package is built or installed."""

import tempfile
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileProto(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "src/vivad")
        with tempfile.TemporaryDirectory() as scratch:
            outputs = [f"--descriptor_set_out={package / '_proto.binpb'}", f"--pyi_out={scratch}"]
            if protoc.main(["protoc", f"--proto_path={self.root}", *outputs, "vivad.proto"]) != 0:
                raise RuntimeError("protoc could not compile vivad.proto")
            # protoc leaves out type arguments, which a strict check asks for.
            (package / "_proto.pyi").write_text("# mypy: ignore-errors\n" + Path(scratch, "vivad_pb2.pyi").read_text())
        build_data["artifacts"].append("/src/vivad/_proto.*")
