"""Catches what a module can do with a tensor that no trace would show.

A tensor that is neither an input, a parameter nor a buffer stays real during a trace, so its values can become Python's
numbers. The trace then holds only for those values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tilewright.graph.traces import form_of, storages, written_arguments

Tensors = dict[int, Tensor]  # By identity.

_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_TO_NUMBER = ("item", "__bool__", "__int__", "__index__", "__float__", "__complex__")
_TO_OBJECT = ("tolist", "numpy", "__array__", "__dlpack__")
_READERS = frozenset(getattr(Tensor, name) for name in (*_TO_NUMBER, *_TO_OBJECT))
_FROM_LISTS = frozenset((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new))
_INDEXERS = frozenset((Tensor.__getitem__, Tensor.__setitem__))


def _tensors(tree: Any) -> Tensors:
    return {id(each): each for each in pytree.tree_leaves(tree) if isinstance(each, Tensor)}


def _reals(tree: Any) -> Tensors:
    return {key: each for key, each in _tensors(tree).items() if not is_fake(each)}


def _listed(arguments: Any) -> Tensors:
    """The real tensors that stand for numbers in a list, which PyTorch reads with no operator."""
    return _reals([each for each in arguments if isinstance(each, list | tuple)])


class Guard(TorchFunctionMode):
    """Lists the tensors that Python reads. Like any such mode, it keeps PyTorch's layers from their fused kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.spelled_out: Tensors = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == _SET_DATA and form_of(args[0]) != form_of(args[1]):
            raise NotImplementedError("it assigns to a tensor's `.data`; write `.copy_()`, or bind a new name")
        if function in _READERS and not is_fake(args[0]):
            self.spelled_out[id(args[0])] = args[0]
            with _disable_current_modes():  # They would put a fake in the tensor's place on the way.
                return function(*args, **kwargs)
        if function is Tensor.__dlpack__:
            raise NotImplementedError("it gives a tensor's memory to another library")
        if function in _FROM_LISTS:
            self.spelled_out |= _listed((*args, *kwargs.values()))
        elif function in _INDEXERS:
            self.spelled_out |= _listed(args[1] if isinstance(args[1], tuple) else args[1:2])
        return function(*args, **kwargs)


class _Folding(TorchDispatchMode):
    """Export runs some operators on the real tensors: to fold constants, or for a number, as in `x[: self.count]`."""

    supports_higher_order_operators = True

    def __init__(self, spelled_out: Tensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: Tensors = {}
        self.saved: list[tuple[Tensor, Tensor]] = []
        self._spelled_out = spelled_out
        self._results: dict[int, tuple[Tensor, Tensors]] = {}  # Each is kept alive, with the real tensors behind it.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, _tensors((args, kwargs))
        sources: Tensors = {}
        for key, each in given.items():
            sources |= self._results[key][1] if key in self._results else _reals(each)
        for position in written_arguments(operation):
            target = args[position] if position < len(args) else kwargs.get(operation._schema.arguments[position].name)
            self._note_writes(_reals(target), is_real=not any(map(is_fake, given.values())))
        if torch.Tag.data_dependent_output in getattr(operation, "tags", ()):
            self._spelled_out |= sources
        result = operation(*args, **kwargs)
        self._results |= {key: (each, sources) for key, each in _tensors(result).items() if sources}
        return result

    def _note_writes(self, targets: Tensors, *, is_real: bool) -> None:
        self.written |= targets
        if is_real:
            with _disable_current_modes():
                self.saved += [(each, each.clone()) for each in targets.values()]


@contextmanager
def folding_guard(spelled_out: Tensors) -> Iterator[TorchDispatchMode]:
    """Gives a mode for export to run the module in. It adds to `spelled_out`, and what export writes is undone."""
    mode = _Folding(spelled_out)
    try:
        yield mode
    finally:
        for real, before in reversed(mode.saved):
            real.copy_(before)
    if set(storages(mode.written)) & set(storages(spelled_out)):
        raise NotImplementedError("it both updates a tensor and reads it as Python numbers")
