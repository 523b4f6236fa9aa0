"""A user's own tile kernel as a launch of the plan, which a CUDA graph, a saved engine or a C library can then hold.

A call that does not plainly fit the kernel's signature is left to the kernel's launcher, whose errors say why.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import fx

from tilewright.compiler.targets import Target
from tilewright.compiler.torch_op import DEFINITIONS, Definition
from tilewright.graph.frontend.functionalize import on_copies
from tilewright.graph.ir.builder import Builder, Unsupported
from tilewright.graph.ir.nodes import Fake, Value, is_supported
from tilewright.graph.ops.registry import require
from tilewright.ir import host
from tilewright.ir.expr import AddressParameter, Buffer, Expr, Var
from tilewright.ir.program import Program
from tilewright.ir.size import Size, SymbolicSize, constant, equal
from tilewright.ir.symbols import even_sizes, readings
from tilewright.ir.visit import variables_in
from tilewright.kernels.core.launch import KernelSpec, Params, Queue
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View, same_strides
from tilewright.kernels.elementwise.pointwise import run_copy
from tilewright.language import PrimFunc
from tilewright.runtime.arguments import limits
from tilewright.runtime.launcher import used_by, written_by
from tilewright.torch_private import OpOverload, pytree

_Values: TypeAlias = dict[Buffer | Var, Any]  # A tensor's layout, or a scalar.


def definition_of(node: fx.Node) -> Definition | None:
    operator = node.args[0] if node.target is on_copies else node.target
    return DEFINITIONS.get(operator.name()) if isinstance(operator, OpOverload) else None


def _users_program(_: Params, function: PrimFunc, passed: tuple[int, ...], on_chip_sizes: tuple[int, ...]) -> PrimFunc:
    """Its parameters become the arguments at `passed`, since the plan allocates the results and knows the symbols."""
    program = function.program.with_sizes(on_chip_sizes) if on_chip_sizes else function.program
    params = tuple(program.arguments[position] for position in passed)
    return replace(function, program=replace(program, params=params, results=()))


@dataclass(frozen=True)
class TileKernel(Template[None]):
    """`parameters` has a scalar for each of the program's that is one, and the layout of each tensor.

    `given` and `returned` are the positions there of the operands and of the results. Those in `written` are mutated.
    """

    spec: KernelSpec
    parameters: tuple[Fake | Size | float, ...]
    given: tuple[int, ...]
    returned: tuple[int, ...]
    written: frozenset[int]

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand("whole", is_mutated=True) if k in self.written else Operand() for k in self.given]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        layouts: list[Any] = [self.parameters[position] for position in self.returned]
        return [Result(each.shape, each.dtype) for each in layouts]

    def emit(self, queue: Queue, arguments: Arguments, schedule: None) -> None:
        views = dict(zip((*self.given, *self.returned), (*arguments.operands, *arguments.outputs), strict=True))
        passed: list[Any] = [
            _laid_out(queue, views[k], each) if k in views else each  # type: ignore[arg-type]
            for k, each in enumerate(self.parameters)
        ]
        for k in (k for k in self.given if passed[k].buffer is not views[k].buffer):
            run_copy(queue, views[k], passed[k])
        queue.run(self.spec, passed)
        for k in (k for k in (*self.returned, *sorted(self.written)) if passed[k].buffer is not views[k].buffer):
            run_copy(queue, passed[k], views[k])


def _laid_out(queue: Queue, view: View, layout: Fake) -> View:
    """The view if it lies that way, and otherwise new memory that does."""
    fits = same_strides(view.shape, view.strides, layout.strides)
    return (view if fits else queue.empty([view.numel()], view.dtype)).as_strided(view.shape, layout.strides)


def lower_tile_kernel(
    g: Builder, definition: Definition, args: Sequence[Any], fakes: Sequence[Any], traced: Any
) -> Any:
    """`fakes` are the arguments as they were traced, and `traced` the node's value. Their tensors have no gaps."""
    program = definition.function.program
    inputs = [each for k, each in enumerate(program.params) if k not in definition.outputs]
    returned = [*(program.params[k] for k in definition.outputs), *program.results]
    written = written_by(program).intersection(inputs)
    results = [each for each in pytree.tree_leaves(traced) if isinstance(each, Fake)]
    require(_allows(definition.target, g.machine.target), "it has another target")
    require(not any(x.absolute for kernel in program.kernels for x in kernel.buffers), "it follows pointers")
    require(results and len(results) == len(returned) + len(written), "its effects are not among its results")
    operands = {each: arg for each, arg in zip(inputs, args, strict=True) if isinstance(arg, Value)}
    values = {each: fake if each in operands else arg for each, arg, fake in zip(inputs, args, fakes, strict=True)}
    values |= zip(returned, results, strict=False)
    absent = {each for each in inputs if isinstance(each, Buffer) and values[each] is None} - {*used_by(program)}
    values = _with_symbols({each: _checked(each, value) for each, value in values.items() if each not in absent})
    needed = [x for x in program.symbols if x not in values and x in _variables_outside(absent, program)]
    require(not needed, "a size is read from a tensor that is absent")
    for tensor in (each for each in values if isinstance(each, Buffer)):
        _check_layout(tensor, values)

    passed = [each for each in program.arguments if each in values]
    options = tuple(map(program.arguments.index, passed)), tuple(constant(values[x]) for x in program.on_chip_sizes)
    given, outputs, mutated = (tuple(map(passed.index, each)) for each in (operands, returned, written))
    spec = KernelSpec(_users_program, (), (definition.function, *options))
    g.name = program.name
    template = TileKernel(spec, tuple(values[each] for each in passed), given, outputs, frozenset(mutated))
    found = iter(g.call(template, *operands.values()))
    return pytree.tree_map_only(Fake, lambda _: next(found), traced)


def _variables_outside(absent: Collection[Buffer], program: Program) -> set[Var]:
    sizes = [size for tensor in program.tensors if tensor not in absent for size in (*tensor.shape, *tensor.strides)]
    sizes += [extent for kernel in program.kernels for extent in kernel.grid]
    return set[Var]().union(*(size.variables for size in sizes), *(variables_in(x.body) for x in program.kernels))


def _allows(asked: Target, actual: Target) -> bool:
    if asked.kind not in ("auto", actual.kind):
        return False
    return asked.chip is None or (actual.chip is not None and replace(asked.chip, sms=actual.chip.sms) == actual.chip)


def _checked(parameter: Buffer | Var, value: Any) -> Any:
    if isinstance(parameter, Buffer):
        require(isinstance(value, Fake) and value.dim() == len(parameter.shape), "a tensor is absent")
        dtypes = (torch.int8, torch.uint8) if parameter.unpacked else (parameter.dtype.as_torch(),)
        is_movable = is_supported(value.dtype) or value.dtype == torch.float8_e4m3fn
        require(value.dtype in dtypes and is_movable, "a tensor has another dtype")
        return value
    require(not isinstance(parameter, AddressParameter), "it takes an address")
    if parameter.dtype.is_float:  # Launches are told apart by ==.
        require(type(value) in (int, float) and str(value) not in ("nan", "-0.0"), "a scalar is not a plain number")
        return float(value)
    require(isinstance(value, int | SymbolicSize), "a scalar is not an integer")
    return value


def _with_symbols(given: _Values) -> _Values:
    """A stride means nothing along an extent of 1, so any other reading of its symbol wins."""
    found = [(x, layout) for tensor, layout in given.items() if isinstance(tensor, Buffer) for x in readings(tensor)]
    values = dict(given)
    for reading, layout in sorted(found, key=lambda x: (x[0].is_stride, x[1].shape[x[0].axis] == 1)):
        if reading.symbol not in values:
            values[reading.symbol] = reading.solved(
                (layout.strides if reading.is_stride else layout.shape)[reading.axis]
            )
    for var, value in values.items():
        if isinstance(var, Var) and var.dtype.is_integer:
            low, high = limits(var)
            require(low <= value <= high and equal(value % var.divisor, 0), "an integer is out of its range")
    return values


def _check_layout(tensor: Buffer, values: _Values) -> None:
    layout, names = values[tensor], {x: f"v{number}" for number, x in enumerate(values) if isinstance(x, Var)}

    def value_of(size: Expr) -> Any:
        try:
            return host.evaluate(host.renamed(size, names), {name: values[var] for var, name in names.items()})
        except (LookupError, TypeError):
            raise Unsupported("a size of its tensors is no polynomial") from None

    for extent, stride, size, step in zip(tensor.shape, tensor.strides, layout.shape, layout.strides, strict=True):
        fits = equal(value_of(extent), size) and (size == 1 or 0 in layout.shape or equal(value_of(stride), step))
        require(fits, "a tensor has another shape or other strides")
    require(all(equal(value_of(size) % 2, 0) for size in even_sizes(tensor)), "a packed row is not whole bytes")
