"""TVM's helpers for tests. They need pytest."""

from tilewright.integrations.tilelang._unsupported import all_the_rest
from tilewright.integrations.tilelang.testing import requires_package

__all__ = ["requires_package"]
__getattr__ = all_the_rest(__name__)
