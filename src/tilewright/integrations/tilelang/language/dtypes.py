"""The element types, under the names that TileLang's programs list them by."""

from tilewright.ir.dtypes import NAMES
from tilewright.language import dtype
from tilewright.language.core.formats import DTYPE_FORMATS
from tilewright.language.types.dtypes import ALIASES

__all__ = ["dtype"]

_all_dtypes = [*NAMES, *DTYPE_FORMATS]
_TORCH_DTYPE_TO_STR = {dtype(name).as_torch(): name for name in (*NAMES, "float8_e8m0fnu")}

globals().update({name: dtype(name) for name in (*_all_dtypes, *ALIASES)})
