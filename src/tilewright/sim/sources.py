"""The C++ that the simulator has compiled: its core, once, and each module's kernels."""

import re
from dataclasses import dataclass
from pathlib import Path

from tilewright.backends import c_text
from tilewright.backends.cuda import module as cuda
from tilewright.backends.cuda.module import CudaModule, Launch

_HERE = Path(__file__).parent
TWIN = _HERE / "include" / "ptx.cuh"
_LIBRARY_LINES = 1 << 24  # As in "launch.h".
_FLAGS = ("-fno-exceptions", "-fno-rtti", "-fvisibility=hidden")


@dataclass(frozen=True)
class Source:
    """One translation unit, with its folders of headers and its compiler flags."""

    text: str
    include: tuple[Path, ...]
    flags: tuple[str, ...]


def core_source() -> Source:
    folder = _HERE / "core"
    text = "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cpp")))
    return Source(text, (folder, TWIN.parent, c_text.INCLUDE), (*_FLAGS, "-O1"))  # -O2 takes half as long again.


def entry_name(launch: Launch) -> str:
    return f"tw_entry_{launch.name}"


def _entry(launch: Launch) -> str:
    parameters = ", ".join(f"tw::sim::Parameter{{parameters[{i}]}}" for i in range(len(launch.parameters)))
    return f"""
extern "C" __attribute__((visibility("default")))
void {entry_name(launch)}(const tw::sim::Calls* calls, void** parameters) {{
  tw::sim::core = calls;
  ::{launch.name}({parameters});
}}"""


def _watching_accumulators(source: str) -> str:
    """Makes each `acc[i]` check that it is not in flight. Declarations, strings and wgmma itself are skipped.

    The accumulators are whatever the text passes to a wgmma. If the compiler named them, one that it lost track of
    would lose its wait and this check together.
    """
    names = set(re.findall(r"tw::wgmma\w*<[^>]*>\(&?(\w+)", source))
    if not names:
        return source
    skipped = r'\A(?s:.*?)TW_KERNEL|"(?:\\.|[^"\\\n])*"|tw::(?:wgmma|pin|discard)\w*<[^>]*>\(&?\w+'
    pattern = rf"{skipped}|(?<!\w )\b({'|'.join(sorted(names))})(?=\[)"
    return re.sub(pattern, lambda found: f"tw::sim::watched({found[1]})" if found[1] else found[0], source)


def kernel_source(module: CudaModule) -> Source:
    """The module's text, with the twin in place of "ptx.cuh".

    A compiler looks for an include beside the file that asks for it, so "tile.cuh" is pasted in. Its lines are
    numbered apart, which tells the core that a call came through it.
    """

    def paste(include: re.Match[str]) -> str:
        header = (cuda.INCLUDE / "tile.cuh").read_text(encoding="utf-8")
        next_line = module.source.count("\n", 0, include.end()) + 2
        return f"#line {_LIBRARY_LINES}\n{header}\n#line {next_line}"

    text = re.sub(r'^#include "tile\.cuh".*', paste, _watching_accumulators(module.source), count=1, flags=re.MULTILINE)
    # Without optimisation a kernel builds fastest, and keeps its registers where the core can watch them.
    flags = (*_FLAGS, "-O0", "-fwrapv", "-fsanitize=bounds", "-fsanitize-undefined-trap-on-error")
    return Source(text + "".join(map(_entry, module.launches)), (TWIN.parent, c_text.INCLUDE, cuda.INCLUDE), flags)
