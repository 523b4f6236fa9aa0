"""Gives operators fake results. A model repeats its layers, so most operators have been answered before.

With symbolic sizes, an operator first runs on the traced call's. That gives PyTorch's usual errors, dtypes and axis
orders, where its symbolic code has some of its own. Only the sizes then come from a shape rule, or from that code.
"""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.graph.frontend.layouts import Form, as_extents, is_symbolic, strides_in_order
from tilewright.graph.frontend.shape_rules import shape_by_rule
from tilewright.graph.frontend.symbols import mapped, replayed, sym_int
from tilewright.ir.size import Size, SymbolicSize, constant, example
from tilewright.torch_private import (
    DisableTorchDispatch,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    in_kernel_invocation_manager,
    python_dispatcher,
)

_PLAIN = (type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format, SymbolicSize)
_RECURRENT = {getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_FAKES_LOG = logging.getLogger("torch._subclasses.fake_tensor")


class _Result(NamedTuple):
    """`base` is the operand whose memory it is a view of. With no `form`, it is that operand itself."""

    base: int | None
    form: Form | None = None
    device: Any = None


class _Results(NamedTuple):
    """`container` is None for a single tensor. Each item is None for no tensor."""

    container: type | None
    items: list[_Result | None]


class Fakes:
    """`FakeTensorMode` has a cache too, which is ten times as slow, and takes only PyTorch's own symbols."""

    def __init__(self) -> None:
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.mode.cache_enabled = False
        self._known: dict[Hashable, _Results] = {}

    def like(self, form: Form, device: torch.device, base: Tensor | None = None) -> FakeTensor:
        """It has memory of its own, or that of `base`."""
        shape, strides = list(map(sym_int, form.shape)), list(map(sym_int, form.strides))
        with DisableTorchDispatch():
            if base is None:
                meta = torch.empty_strided(shape, strides, dtype=form.dtype, device="meta")
            elif base.dtype == form.dtype and not all(type(each) is int for each in form.sizes):
                with in_kernel_invocation_manager(self.mode):  # `set_` would ask whether the view is contiguous.
                    meta = base.as_strided(shape, strides, sym_int(form.offset))
            else:
                meta = torch.empty(0, dtype=form.dtype, device="meta")
                meta.set_(base.untyped_storage(), sym_int(form.offset), shape, strides)
            return FakeTensor(self.mode, meta, device)

    def call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """The arguments hold fakes and sizes."""
        return (
            self._from_two_steps(operation, *args) if operation in _RECURRENT else self._call(operation, args, kwargs)
        )

    def _call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        operands: list[Any] = []
        key = _key((*args, *kwargs.items()), operands)
        is_cached = key is not None and isinstance(operation, OpOverload) and operation.namespace == "aten"
        key = operation, key, torch.get_default_dtype()
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if is_cached and (known := self._known.get(key)):
            return self._rebuilt(known, tensors)
        changes_form = isinstance(operation, OpOverload) and _may_change_form(operation)
        if len(tensors) == len(operands) and not any(map(is_symbolic, tensors)):
            with _unlogged():
                described = _described(found := operation(*args, **kwargs), tensors)
        elif changes_form:
            return self._symbolically(operation, args, kwargs)
        else:
            described, found = self._inferred(operation, args, kwargs, tensors)
        if is_cached and described and not changes_form:
            self._known[key] = described
        return found

    def _from_two_steps(self, operation: OpOverload, x: Tensor, first: Any, *args: Any) -> tuple[Tensor, ...]:
        """PyTorch's fake recurrent layer takes 30 ms a step, and on a GPU may give its states an axis too many.

        The last argument is `batch_first`.
        """
        axis, length = int(args[-1]), Form.of(x).shape[int(args[-1])]

        def resized(sequence: Tensor, length: Size) -> FakeTensor:
            form = Form.of(sequence)
            return self.like(form.dense((*form.shape[:axis], length, *form.shape[axis + 1 :])), sequence.device)

        outputs, *last = self._call(operation, (resized(x, 2 if length else 0), first, *args), {})
        shapes = (Form.of(each).shape for each in ([first] if isinstance(first, Tensor) else first))
        forms = (
            Form.of(y)._replace(shape=s, strides=strides_in_order(s, range(3)))
            for y, s in zip(last, shapes, strict=True)
        )
        return resized(outputs, length), *(self.like(form, x.device) for form in forms)

    def _rebuilt(self, results: _Results, operands: Sequence[Tensor]) -> Any:
        def rebuilt(result: _Result | None) -> Tensor | None:
            base = None if result is None or result.base is None else operands[result.base]
            return self.like(result.form, result.device, base) if result and result.form else base

        return (
            rebuilt(results.items[0]) if results.container is None else results.container(map(rebuilt, results.items))
        )

    # ---- Symbolic sizes ----

    def _inferred(
        self, operation: Any, args: Any, kwargs: Any, operands: Sequence[Tensor]
    ) -> tuple[_Results | None, Any]:
        twins = {id(each): self._twin(each) for each in operands}
        given = mapped(lambda x: twins[id(x)] if id(x) in twins else example(x), (args, kwargs))
        usual = self._call(operation, *given)
        described = _described(usual, [twins[id(each)] for each in operands])
        if described is None:
            return None, self._symbolically(operation, args, kwargs)
        if (found := self._generalised(described, operation, args, kwargs, operands)) is None:
            mapped(_pin, (args, kwargs))
            found = _Results(described.container, [_moved(each, operands) for each in described.items])
        return found, self._rebuilt(found, operands)

    def _twin(self, fake: Tensor) -> FakeTensor:
        """It has the traced call's sizes."""
        if not is_symbolic(fake):
            return fake
        if not _is_ordinary(fake):
            raise NotImplementedError("a tensor is not an ordinary dense one")
        return self.like(Form.of(fake).example(), fake.device)

    def _generalised(
        self, usual: _Results, operation: Any, args: Any, kwargs: Any, operands: Sequence[Tensor]
    ) -> _Results | None:
        """The results for every shape, or None if they are known only for the traced call's."""
        forms: Sequence[Form | Sequence[Size] | None] = [shape_by_rule(operation, args, kwargs)] * len(usual.items)
        if not forms or forms[0] is None:
            try:
                found = _described(self._symbolically(operation, args, kwargs), operands)
            except Exception:
                return None
            if not found or [x and x.base for x in found.items] != [x and x.base for x in usual.items]:
                return None
            forms = [x and (x.form or Form.of(operands[x.base or 0])) for x in found.items]
        items = []
        for result, form in zip(usual.items, forms, strict=True):
            if result and result.form:
                if form is None or (form := _fitted(result, form)) is None:
                    return None
                result = result._replace(form=form)
            items.append(result)
        return _Results(usual.container, items)

    def _symbolically(self, operation: Any, args: Any, kwargs: Any) -> Any:
        given = mapped(replayed, (args, kwargs))
        for dispatcher in (nullcontext, python_dispatcher):
            try:
                with _unlogged(), dispatcher():
                    return operation(*given[0], **given[1])
            except Exception as error:
                failure = error
        raise failure


@contextmanager
def _unlogged() -> Iterator[None]:
    """The mode logs each failure, with its traceback."""
    before, _FAKES_LOG.disabled = _FAKES_LOG.disabled, True
    try:
        yield
    finally:
        _FAKES_LOG.disabled = before


@cache
def _may_change_form(operation: OpOverload) -> bool:
    return torch.Tag.inplace_view in operation.tags or any(each.is_out for each in operation._schema.arguments)


def _fitted(usual: _Result, found: Form | Sequence[Size]) -> Form | None:
    """A result's symbolic form, given that or only its shape. None if it is not the usual one for the traced call."""
    assert usual.form is not None
    shape = found.shape if isinstance(found, Form) else tuple(found)
    if tuple(map(example, shape)) != usual.form.shape:
        return None
    shape = as_extents(shape)
    if usual.base is None and (usual.form.is_dense or not isinstance(found, Form)):
        return usual.form.dense(shape)
    if not isinstance(found, Form):
        return None
    pairs = zip(shape, found.strides, usual.form.strides, strict=True)
    is_alike = 0 in usual.form.shape or all(example(size) == 1 or example(a) == b for size, a, b in pairs)
    return found._replace(dtype=usual.form.dtype).resolved() if is_alike else None


def _pin(argument: Any) -> None:
    for size in Form.of(argument).sizes if isinstance(argument, Tensor) else [argument]:
        constant(size)


def _moved(result: _Result | None, operands: Sequence[Tensor]) -> _Result | None:
    """A twin starts where its memory does, but its operand may not."""
    if result is None or result.form is None or result.base is None:
        return result
    base = Form.of(operands[result.base])
    if base.offset == 0 or not is_symbolic(operands[result.base]):
        return result
    offset = base.offset * base.dtype.itemsize // result.form.dtype.itemsize
    return result._replace(form=result.form._replace(offset=result.form.offset + offset))


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_ordinary(value: Any) -> bool:
    """A fake that knows its value may give a shape by it."""
    if type(value) is not FakeTensor or value.constant is not None or value.is_sparse:
        return False
    return not (value.dtype.is_complex and value.is_conj()) and not value.is_neg()


def _key(values: Any, operands: list[Any]) -> Hashable | None:
    """`None` if one of the values cannot be told apart by it. `operands` gains the tensors and the symbolic sizes."""
    key: list[Any] = []
    for value in values:
        if type(value) in _PLAIN:
            key.append((type(value), value))
            operands += [value] * (type(value) is SymbolicSize)
        elif type(value) is float:
            key.append(value.hex())
        elif isinstance(value, tuple | list):
            key.append(_key(value, operands))
        elif isinstance(value, Tensor):
            earlier = next((k for k, each in enumerate(operands[:8]) if each is value), None)
            key.append((Form.of(value), value.fake_device, earlier) if _is_ordinary(value) else None)  # type: ignore[attr-defined]
            operands.append(value)
        else:
            key.append(None)
    return None if None in key else tuple(key)


def _described(found: Any, operands: Sequence[Tensor]) -> _Results | None:
    """`None` if the results could not be made again from that."""
    container = type(found) if type(found) in (tuple, list) else None
    items: list[_Result | None] = []
    fresh: set[int] = set()
    for result in found if container else [found]:
        if result is None:
            items.append(None)
            continue
        if not _is_ordinary(result):
            return None
        form, storage = Form.of(result), _storage(result)
        bases = [k for k, each in enumerate(operands) if _is_ordinary(each) and _storage(each) == storage]
        if len({id(operands[k]) for k in bases}) > 1 or (not bases and (form.offset != 0 or storage in fresh)):
            return None
        fresh.add(storage)
        is_operand = bases and result is operands[bases[0]]
        items.append(
            _Result(bases[0]) if is_operand else _Result(bases[0] if bases else None, form, result.fake_device)
        )
    return _Results(container, items)
