"""Casts."""

from tilewright.language.ops.casts import ROUNDING_MODES, cast

__all__ = ["cast"]

_VALID_CAST_ROUNDING_MODES = set(ROUNDING_MODES)
