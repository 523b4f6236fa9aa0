"""Sizes mean in C what they mean in Python."""

import ctypes
import itertools
import subprocess
from pathlib import Path

from tilewright.executor.library import text
from tilewright.executor.library.text import SizeCode, function
from tilewright.executor.size_code import evaluator
from tilewright.ir import host

PACKAGE = Path(text.__file__).parent
OPERATORS = "+", "-", "*", "//", "%", "min", "max", "&", "|", "^", "<", "<=", "==", "!="
TREES = [
    *([op, "a", "b"] for op in OPERATORS),
    *([op, "a", -3] for op in ("//", "%", "-")),
    *([op, "a", ["abs", "b"]] for op in ("<<", ">>")),
    ["select", ["or", ["<", "a", 0], ["not", ["<", "b", 2]]], ["neg", "a"], "b"],
    ["and", ["<", "a", 2**70], ["<", "b", 3]],
    ["cast", ["*", ["cast", "a", "float64"], 1.5], "int64"],
]


def test_sizes_are_pythons_and_an_overflow_is_noticed(tmp_path):
    sizes, code = [*map(host.from_tree, TREES)], SizeCode({"a": "a", "b": "b"})
    for size in sizes:
        code.append(code.name(size))
    (tmp_path / "runtime").mkdir()
    for name in ("interface.h", "runtime/description.h"):
        (tmp_path / name).write_text((PACKAGE / name).read_text())
    (tmp_path / "config.h").write_text("#define TW_CUDA 0\n#define TW_PUBLIC(name) name\n")
    source = function("bool sizes(int64_t a, int64_t b, int64_t *values)", [*code.lines, "return fits;"])
    (tmp_path / "sizes.c").write_text('#include "runtime/description.h"\n' + source.removeprefix("static "))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "sizes.so", "sizes.c"], cwd=tmp_path, check=True)
    found, in_c = (ctypes.c_int64 * len(sizes))(), ctypes.CDLL(tmp_path / "sizes.so").sizes
    in_c.restype, in_c.argtypes = ctypes.c_bool, (ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    in_python = evaluator(sizes)
    for a, b in itertools.product([*range(-7, 8), 2**40], range(-7, 8)):
        assert in_c(a, b, found) and [*found] == in_python({"a": a, "b": b})
    assert not in_c(2**62, 4, found)
