"""Lets a loaded engine take NumPy's and other libraries' arrays where it takes tensors."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from tilewright.executor.arguments import Call
from tilewright.runtime.arguments import as_tensor, is_array, is_read_only


def as_tensors(call: Call) -> tuple[Call, dict[int, bool]]:
    """The call with a tensor for each array. Also gives those tensors' ids, and whether a write reaches the array."""
    tensors, is_writable = dict[int, Tensor](), dict[int, bool]()

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or not is_array(leaf):
            return leaf
        if id(leaf) not in tensors:
            is_copied = isinstance(leaf, np.ndarray) and not _can_be_shared(leaf)
            tensor = tensors[id(leaf)] = as_tensor(leaf.astype(leaf.dtype.newbyteorder("=")) if is_copied else leaf)
            is_writable[id(tensor)] = not (is_copied or is_read_only(leaf))
        return tensors[id(leaf)]

    return replace(call, leaves=[*map(converted, call.leaves)]), is_writable


def _can_be_shared(array: np.ndarray) -> bool:
    is_forward = all(stride >= 0 and not stride % max(array.itemsize, 1) for stride in array.strides)
    return is_forward and array.flags.writeable and array.flags.aligned and array.dtype.isnative
