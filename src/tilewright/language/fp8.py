"""The names of the 8-bit float types on this platform."""

from tilewright.language.core.trace import error
from tilewright.language.types.values import dtype

_TYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def determine_fp8_type(fp8_format: str = "e4m3") -> dtype:
    if fp8_format not in _TYPES:
        raise error(f"the 8-bit float formats are {' and '.join(_TYPES)}, not {fp8_format!r}")
    return dtype(_TYPES[fp8_format])
