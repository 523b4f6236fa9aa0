"""TVM's script language, of which programs use one function."""

from . import ir

__all__ = ["ir"]
