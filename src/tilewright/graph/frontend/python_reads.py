"""Catches what Python can learn of a tensor, or do to one, without any operator showing it."""

from collections.abc import Iterator
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilewright.compiler.torch_op import opaque
from tilewright.graph.frontend.layouts import view_of
from tilewright.graph.frontend.python_numbers import for_python
from tilewright.graph.frontend.recorder import Recorder
from tilewright.guards import paused, resumed
from tilewright.torch_private import FakeTensor, TensorBase, disable_current_modes


def _methods(names: str) -> frozenset[Any]:
    return frozenset(getattr(Tensor, name) for name in names.split())


def _properties(names: str, accessor: str) -> frozenset[Any]:
    return frozenset(getattr(vars(TensorBase)[name], accessor) for name in names.split())


_NATIVE = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_PLAIN = frozenset((Tensor, nn.Parameter, FakeTensor))
_ARRAYS = _methods("numpy __array__")
_READERS = _ARRAYS | _methods(
    "item __bool__ __int__ __index__ __float__ __complex__ tolist __dlpack__ __repr__ __format__"
)
_LAYOUTS = _methods("stride is_contiguous dim_order is_set_to")
_OFFSETS = _methods("storage_offset as_strided as_strided_") | {torch.as_strided}
_ADDRESSES = _methods("data_ptr untyped_storage storage") | _properties("grad", "__get__")
_ANNOTATIONS = _methods("requires_grad_ register_hook retain_grad") | _properties("requires_grad grad", "__set__")
_FROM_NUMBERS = frozenset((torch.tensor, torch.as_tensor, Tensor.new_tensor))
_FROM_LISTS = _FROM_NUMBERS | {torch.asarray, Tensor.new}
_INDEXERS = _methods("__getitem__ __setitem__")
(_GET_DATA,), (_SET_DATA,) = _properties("data", "__get__"), _properties("data", "__set__")
(_GET_VERSION,), (_GET_REQUIRES_GRAD,) = _properties("_version", "__get__"), _properties("requires_grad", "__get__")


def _tensors(values: Any) -> Iterator[Tensor]:
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif type(each) in (tuple, list):
            yield from _tensors(each)


class PythonReads(TorchFunctionMode):
    """Like any such mode, it also keeps PyTorch's layers from their fused kernels."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.reads_strides = self.reads_offsets = False

    @opaque
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return paused(self._call, function, types, args, kwargs or {})

    def _call(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        for tensor in _tensors((*args, *kwargs.values())):
            recorder.watch.touch(tensor)
        if function in _READERS:
            return self._read(function, args, kwargs)
        if function == _GET_DATA:
            return args[0].detach()
        if function == _SET_DATA:
            if view_of(recorder.fake(args[0])) != view_of(recorder.fake(args[1])):
                recorder.watch.stop("it assigns to a tensor's `.data`", help="write `.copy_()`, or bind a new name")
            return None
        recorder.watch.minds_requires_grad |= function == _GET_REQUIRES_GRAD
        if function in _ADDRESSES or (function == _GET_VERSION and recorder.is_outside(args[0])):
            recorder.watch.stop("it asks for a tensor's memory, version or gradient, as for another library's use")
        elif function in _ANNOTATIONS and recorder.is_outside(args[0]):
            recorder.watch.stop("it changes how autograd treats a tensor that outlives the call")
        elif function in _FROM_LISTS or function in _INDEXERS:
            self._note_listed((*args, *kwargs.values()) if function in _FROM_LISTS else _index_of(args))
        if function in _FROM_NUMBERS and (found := _of_sizes(function, args, kwargs)) is not None:
            return found
        args = _selected(*args) if function in _INDEXERS and recorder.watch.is_symbolic else args
        self.reads_offsets |= function in _OFFSETS
        self.reads_strides |= function in _LAYOUTS or self.reads_offsets
        if type(function) in _NATIVE and _PLAIN.issuperset(types):
            return for_python(function(*args, **kwargs))
        return for_python(resumed(function, *args, **kwargs))

    def _read(self, function: Any, args: Any, kwargs: Any) -> Any:
        value = self._recorder.value(args[0])
        with disable_current_modes():
            # Nothing could follow a write to the memory.
            found = function(value.clone() if function is Tensor.__dlpack__ else value, *args[1:], **kwargs)
        if function in _ARRAYS:
            found.flags.writeable = False
        return found

    def _note_listed(self, arguments: Any) -> None:
        """PyTorch reads a real tensor that stands for a number in a list with no operator."""
        for tensor in _tensors([each for each in arguments if isinstance(each, list | tuple)]):
            if not isinstance(tensor, FakeTensor):
                self._recorder.value(tensor)


def _of_sizes(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A tensor of one size or of a list of them, which PyTorch would pin."""
    is_method = function is Tensor.new_tensor
    if len(args) != 1 + is_method or not kwargs.keys() <= {"dtype", "device"}:
        return None
    numbers = args[-1] if (is_list := type(args[-1]) in (tuple, list, torch.Size)) else args[-1:]
    if not any(isinstance(x, torch.SymInt) for x in numbers) or any(x.__class__ is not int for x in numbers):
        return None
    like = function(*args[:-1], 0, **kwargs)
    parts = [torch.full((), each, dtype=like.dtype, device=like.device) for each in numbers]
    return torch.stack(parts) if is_list else parts[0]


def _selected(tensor: Tensor, index: Any, *value: Any) -> tuple[Any, ...]:
    """An indexer's arguments, once the sizes that are whole indices have been applied. PyTorch would pin them."""
    parts = list(index) if type(index) is tuple else [index]
    positions = [k for k, each in enumerate(parts) if isinstance(each, torch.SymInt)]
    if not positions or not all(each is None or each is ... or each.__class__ in (int, slice) for each in parts):
        return tensor, index, *value
    for position in reversed(positions):
        before, after = ([x for x in side if x is not None] for side in (parts[:position], parts[position + 1 :]))
        tensor = tensor.select(-len(after) - 1 if any(x is ... for x in before) else len(before), parts.pop(position))
    return tensor, tuple(parts), *value


def _index_of(args: Any) -> Any:
    return args[1] if isinstance(args[1], tuple) else args[1:2]
