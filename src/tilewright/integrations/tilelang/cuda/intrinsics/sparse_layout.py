"""The format of `T.gemm_sp`'s operands, for the kernels that compress them."""

from typing import Any

from tilewright.language import dtype
from tilewright.language.types.dtypes import ALIASES

_NARROW = ("float16", "bfloat16", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")
_GROUPS = {dtype("float32"): (1, 2), **dict.fromkeys(map(dtype, _NARROW), (2, 4))}
_SPELLINGS = *_GROUPS, *ALIASES, *(each.as_torch() for each in _GROUPS)
GROUP_CONFIG = {each: _GROUPS[dtype(each)] for each in _SPELLINGS if dtype(each) in _GROUPS}
"""How many elements are kept of each group, and the size of a group, by any spelling of a dtype."""


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """The columns of a dense A that one element of the metadata covers."""
    return GROUP_CONFIG[dtype(a_dtype)][1] * dtype(meta_dtype).bits // 4


def get_e_replicate_factor(a_dtype: Any) -> int:
    return 1 if dtype(a_dtype).bits == 8 else 2
