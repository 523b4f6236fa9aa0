"""The classes of TVM's expressions. Programs only test for `Var`."""

from tilewright.integrations.tilelang._unsupported import all_the_rest
from tilewright.language import Var

__all__ = ["Var"]
__getattr__ = all_the_rest(__name__)
