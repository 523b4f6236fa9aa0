"""TileLang's names that Tilewright does not implement. Each can be imported, and refuses to be used."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from tilewright.language.core.spelling import intended
from tilewright.language.core.trace import error

# What the names belong to, and what to do instead: the names, as patterns.
_TABLE = {
    ("these forms of external code", "use T.call_extern"): "call_intrin tvm_access_ptr CUDASourceCodeKernel",
    ("these warp-level instructions", ""): "activemask ballot match_*_sync",
    ("these explicit instructions", "write T.copy and T.gemm in a T.Pipelined loop"): (
        "tma_* wgmma_* warpgroup_* ptx_* WS* create_list_of_mbarrier get_mbarrier"
    ),
    ("these ways for blocks to work together", "use T.sync_grid, T.cluster_sync or T.Persistent"): (
        "sync_global PersistentTileScheduler"
    ),
    ("explicit vectors", "use T.copy or T.Parallel, which vectorise"): (
        "ldg* stg* lds* sts* Ramp Broadcast Shuffle *int[0-9]*x[0-9]* *float[0-9]*x[0-9]*"
    ),
    ("these narrow types", ""): "float4_* float6_* float8_*fnuz",
    ("the instructions of other chips", ""): "tcgen05_* alloc_tmem alloc_*desc* clc_* tvm_mfma* tvm_rdna_* simdgroup_*",
    ("TVM's own constructs", ""): (
        "sblock* block block_attr match_buffer launch_thread let LetStmt decl_buffer reads writes axis init"
    ),
}


class Unsupported:
    """Stands for a construct that is not implemented."""

    def __init__(self, name: str, family: str, help: str = "") -> None:
        self._name, self._family, self._help = name, family, help

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise error(
            f"{self._name} is not supported", note=f"Tilewright does not implement {self._family}", help=self._help
        )

    __call__ = __getitem__ = __instancecheck__ = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Unsupported(f"{self._name}.{name}", self._family, self._help)

    def __repr__(self) -> str:
        return self._name


def lookup(name: str, known: Collection[str]) -> Unsupported:
    for (family, help), patterns in _TABLE.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return Unsupported(f"T.{name}", family, help)
    meant = None if name.startswith("_") else intended(name, known)
    raise AttributeError(f"tilewright.language has no `{name}`" + (f"; did you mean `{meant}`?" if meant else ""))
