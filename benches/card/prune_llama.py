"""Copies llama.cpp's source, cut to what Qwen3 in Q4_K_M runs, so that it builds in minutes. No kernel is changed.

Usage: prune_llama.py SOURCE TARGET
"""

import re
import shutil
import sys
from pathlib import Path

KEPT_FOLDERS = ["cmake", "ggml", "include", "licenses", "src", "vendor"]
KEPT_FILES = ["CMakeLists.txt", "LICENSE"]
KEPT_BACKENDS = ["ggml-cpu", "ggml-cuda"]
UNUSED_OPERATIONS = re.compile(
    "acc|add-id|arange|argsort|clamp|col2im|conv(?!ert)|count-equal|cross-entropy|cumsum|diag|dsv4|fill|gated|gla|"
    "im2col|lightning|mean|moe-w|opt-step|out-prod|pad|pool|roll|snake|softcap|solve|ssm|sum|top-k|tri|tsembd|"
    "upscale|wkv"
)
# Matmuls of other types, and attention for heads of other widths than 128.
UNUSED_INSTANCES = re.compile(r"mmf|mmq(?!.*q[46]_k)|fattn-tile(?!.*dkq128)")
OTHER_HEAD_WIDTHS = re.compile(r"^DECL(?!.*\(\s*128,).*\n", re.MULTILINE)
OTHER_VECTOR_TYPES = re.compile(
    r" +case GGML_TYPE_(?!Q[46]_K)\w+:\n +mul_mat_vec_q_switch_ncols_dst.*?break;\n", re.DOTALL
)


def cut(path: Path, pattern: re.Pattern[str]) -> None:
    path.write_text(pattern.sub("", path.read_text(encoding="utf-8")), encoding="utf-8")


def prune(source: Path, target: Path) -> None:
    for name in KEPT_FOLDERS:
        shutil.copytree(source / name, target / name)
    for name in KEPT_FILES:
        shutil.copy(source / name, target)
    for backend in (target / "ggml/src").iterdir():
        if backend.is_dir() and backend.name not in KEPT_BACKENDS:
            shutil.rmtree(backend)
    cuda = target / "ggml/src/ggml-cuda"
    for path in cuda.glob("*.cu"):
        if UNUSED_OPERATIONS.match(path.name):
            path.unlink()
    for path in cuda.glob("template-instances/*.cu"):
        if UNUSED_INSTANCES.match(path.name):
            path.unlink()
        elif path.name.startswith(("fattn-mma", "fattn-vec")):
            cut(path, OTHER_HEAD_WIDTHS)
    cut(cuda / "mmvq.cu", OTHER_VECTOR_TYPES)


if __name__ == "__main__":
    prune(Path(sys.argv[1]), Path(sys.argv[2]))
