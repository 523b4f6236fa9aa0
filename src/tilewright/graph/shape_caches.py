"""Caches of the whole process whose entries are for one shape. They are of little use once its plan is built."""

from typing import Any

from tilewright.graph.ir import indexing
from tilewright.torch_private import FakeTensorMode

MOST_ENTRIES = 2048  # Below this they are kept, for the equal layers that `tw.accelerate` compiles one by one.


def trim() -> None:
    """PyTorch's cache of fake results has no bound, and ours are sized for the largest graph."""
    if len(FakeTensorMode.cache) > MOST_ENTRIES:
        FakeTensorMode.cache.clear()
    functions: list[Any] = [each for each in vars(indexing).values() if hasattr(each, "cache_info")]
    bounded = [each for each in functions if each.cache_info().maxsize]  # One with no bound may give identities.
    if sum(each.cache_info().currsize for each in bounded) > MOST_ENTRIES:
        for each in bounded:
            each.cache_clear()
