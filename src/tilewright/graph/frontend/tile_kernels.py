"""A user's own tile kernel as a launch of the plan, which a CUDA graph, a saved engine or a C library can then hold.

A call that does not plainly fit the kernel's signature is left to the kernel's launcher, whose errors say why.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from tilewright.compiler.targets import Target
from tilewright.compiler.torch_op import DEFINITIONS, Definition
from tilewright.graph.frontend.functionalize import on_copies
from tilewright.graph.ir.builder import Builder, Unsupported
from tilewright.graph.ir.nodes import Fake, Value, is_supported
from tilewright.graph.ops.registry import require
from tilewright.ir import host
from tilewright.ir.expr import AddressParameter, Buffer, Expr, Var
from tilewright.ir.size import Size, SymbolicSize, constant, equal
from tilewright.kernels.core.launch import KernelSpec, Params, Queue
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type
from tilewright.kernels.core.view import View
from tilewright.kernels.elementwise.pointwise import run_copy
from tilewright.language import PrimFunc
from tilewright.runtime.arguments import limits
from tilewright.runtime.launcher import written_by
from tilewright.torch_private import OpOverload, pytree


def definition_of(node: fx.Node) -> Definition | None:
    operator = node.args[0] if node.target is on_copies else node.target
    return DEFINITIONS.get(operator.name()) if isinstance(operator, OpOverload) else None


def _users_program(_: Params, function: PrimFunc, on_chip_sizes: tuple[int, ...]) -> PrimFunc:
    """Its results become parameters, since the plan allocates them."""
    program = function.program.with_sizes(on_chip_sizes) if on_chip_sizes else function.program
    return replace(function, program=replace(program, params=(*program.params, *program.results), results=()))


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
    fits = all(a == b or size == 1 for a, b, size in zip(view.strides, layout.strides, view.shape, strict=True))
    return (view if fits else queue.empty([view.numel()], view.dtype)).as_strided(view.shape, layout.strides)


def lower_tile_kernel(
    g: Builder, definition: Definition, args: Sequence[Any], fakes: Sequence[Any], traced: Any
) -> Any:
    """`fakes` are the arguments as they were traced, and `traced` the node's value. Their tensors have no gaps."""
    program = definition.function.program
    declared, writes = (*program.params, *program.results), written_by(program)
    inputs = [k for k in range(len(program.params)) if k not in definition.outputs]
    returned = (*definition.outputs, *range(len(program.params), len(declared)))
    written = [k for k in inputs if declared[k] in writes]
    require(_allows(definition.target, g.machine.target), "it has another target")
    require(not any(x.absolute for kernel in program.kernels for x in kernel.buffers), "it follows pointers")
    results = [each for each in pytree.tree_leaves(traced) if isinstance(each, Fake)]
    require(results and len(results) == len(returned) + len(written), "its effects are not among its results")
    passed = (fake if isinstance(arg, Value) else arg for arg, fake in zip(args, fakes, strict=True))
    found = dict(zip((*inputs, *returned), (*passed, *results), strict=False))
    parameters = tuple(_checked(each, found[k]) for k, each in enumerate(declared))
    values = _symbols(declared, parameters)
    require(values.keys() >= {*program.symbols}, "a size must be solved for")
    for each, parameter in zip(declared, parameters, strict=True):
        if isinstance(each, Buffer):
            _check_layout(each, parameter, values)
    on_chip_sizes = tuple(constant(values[var]) for var in program.on_chip_sizes)
    operands = {k: each for k, each in zip(inputs, args, strict=True) if isinstance(each, Value)}
    spec = KernelSpec(_users_program, (), (definition.function, on_chip_sizes))
    template = TileKernel(spec, parameters, tuple(operands), returned, frozenset(written))
    g.name = program.name
    outputs = iter(g.call(template, *operands.values()))
    return pytree.tree_map_only(Fake, lambda _: next(outputs), traced)


def _allows(asked: Target, actual: Target) -> bool:
    if asked.kind not in ("auto", actual.kind):
        return False
    return asked.chip is None or (actual.chip is not None and replace(asked.chip, sms=actual.chip.sms) == actual.chip)


def _checked(parameter: Buffer | Var, value: Any) -> Any:
    if isinstance(parameter, Buffer):
        fits = isinstance(value, Fake) and (value.dtype, value.dim()) == (
            parameter.dtype.as_torch(),
            len(parameter.shape),
        )
        require(fits and is_supported(value.dtype) and parameter.unpacked is None, "a tensor is absent, or has another dtype")
        return value
    require(not isinstance(parameter, AddressParameter), "it takes an address")
    if parameter.dtype.is_float:  # Launches are told apart by ==.
        require(type(value) in (int, float) and str(value) not in ("nan", "-0.0"), "a scalar is not a plain number")
        return float(value)
    require(isinstance(value, int | SymbolicSize), "a scalar is not an integer")
    return value


def _symbols(declared: Sequence[Buffer | Var], parameters: Sequence[Any]) -> dict[Var, Any]:
    """The value of each integer that the kernel is passed."""
    pairs = [*zip(declared, parameters, strict=True)]
    values = {var: value for var, value in pairs if isinstance(var, Var) and var.dtype.is_integer}
    for tensor, layout in ((a, b) for a, b in pairs if isinstance(a, Buffer)):
        for size, value in zip((*tensor.shape, *tensor.strides), (*layout.shape, *layout.strides), strict=True):
            if isinstance(size, Var):
                values.setdefault(size, value)
    for var, value in values.items():
        low, high = limits(var)
        require(low <= value <= high and equal(value % var.divisor, 0), "an integer is out of its range")
    return values


def _check_layout(tensor: Buffer, layout: Fake, values: Mapping[Var, Any]) -> None:
    names = {var: f"v{number}" for number, var in enumerate(values)}

    def value_of(size: Expr) -> Any:
        try:
            return host.evaluate(host.renamed(size, names), {names[var]: each for var, each in values.items()})
        except (LookupError, TypeError):
            raise Unsupported("a size of its tensors is no polynomial") from None

    for extent, stride, size, step in zip(tensor.shape, tensor.strides, layout.shape, layout.strides, strict=True):
        fits = equal(value_of(extent), size) and (size == 1 or 0 in layout.shape or equal(value_of(stride), step))
        require(fits, "a tensor has another shape or other strides")
