"""The ways to spell an element type."""

from typing import Any

import torch

from tilewright.ir.dtypes import NAMES, DType
from tilewright.language.core.formats import DTYPE_FORMATS
from tilewright.language.core.trace import error

ALIASES = {
    "float": "float32", "half": "float16", "double": "float64", "tfloat32": "float32", "float8_e4m3": "float8_e4m3fn",
    "short": "int16", "int": "int32", "long": "int64", "uint": "uint32",
}  # fmt: skip

_SPELLINGS: dict[Any, DType] = {
    **{name: DType(name) for name in NAMES},
    **{alias: DType(name) for alias, name in ALIASES.items()},
    **{DType(name).as_torch(): DType(name) for name in NAMES},
    **{name: format.value for name, format in DTYPE_FORMATS.items()},
    torch.float8_e8m0fnu: DTYPE_FORMATS["float8_e8m0fnu"].value,
    **{bool: DType("bool"), int: DType("int32"), float: DType("float32")},
}


def is_dtype(spelling: object) -> bool:
    return isinstance(spelling, str | torch.dtype | type) and spelling in _SPELLINGS


def element_type(spelling: object) -> DType:
    if not is_dtype(spelling):
        raise error(
            f"the dtype {spelling!r} is not supported", note=f"the dtypes are {', '.join((*NAMES, *DTYPE_FORMATS))}"
        )
    return _SPELLINGS[spelling]
