"""Turns a group's expressions into the callables and views that the kernel library takes.

What is left of an expression names no tensor, size or stride, so equal layers share a kernel.
"""

from collections.abc import Callable, Mapping, Sequence

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import is_view
from tilewright.graph.ir.expression import Expression, Given, given, given_size, given_table
from tilewright.graph.ir.indexing import Digits
from tilewright.graph.ir.nodes import StridedLayouts, Value, loads_of, source_of, stored_type
from tilewright.graph.passes.groups import result
from tilewright.graph.passes.layout import position
from tilewright.ir.expr import Binary, Call, Cast, Expr, Extent, Load, Select, Var, cast
from tilewright.ir.functions import function
from tilewright.ir.size import Size, hint
from tilewright.ir.visit import rewriter, subexpressions
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.view import View


def make_epilogue(
    order: Sequence[Var],
    stores: Mapping[Value, tuple[Sequence[Expr], Expr]],
    others: Sequence[Expr],
    layouts: StridedLayouts,
    tensor: Callable[[Value], View],
) -> tuple[Epilogue, list[Expression]]:
    """The epilogue that stores each value's expression at its index, and `others` as functions of the same point.

    A load becomes a strided operand if cutting the axes into digits allows, and otherwise indexes a table.
    """
    bodies = [*(body for _, body in stores.values()), *others]
    digits, strided = Digits.of(order), []
    for load in loads_of(*bodies):
        is_plain = is_view(load) and indexing.is_inside(load.indices, source_of(load).sizes)
        if is_plain and (finer := digits.straightened(at := position(load, layouts))) and not _is_shuffle(at, finer):
            digits = finer
            strided.append(load)
    shape = tuple(map(indexing.extent, digits.order))

    def view(value: Value, start: Size, strides: tuple[Size, ...]) -> View:
        return tensor(value).as_strided(shape, strides, tensor(value).offset + start)

    def layout(load: Load) -> tuple[Value, Size, tuple[Size, ...]]:
        found = indexing.as_strides(digits(position(load, layouts)), digits.order)
        assert found is not None, "cutting axes further keeps strides plain"
        return source_of(load), *found

    operand_of = {load: layout(load) for load in strided}
    operands, tables, counted = list(dict.fromkeys(operand_of.values())), dict[Value, int](), dict[Var, int]()
    sizes: dict[Size, int] = {}

    def as_operand(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr in operand_of:
            return cast(
                given("operands", operands.index(operand_of[expr]), stored_type(source_of(expr).stored)), expr.dtype
            )
        return expr

    def anonymous(expr: Expr) -> Expr:
        match expr:
            case Load(Value() as value, index):
                table = given_table(tables.setdefault(value, len(tables)), stored_type(value.stored))
                return cast(Load(table, tuple(index[axis] for axis in _outermost_first(tensor(value)))), expr.dtype)
            case Extent():
                return given_size(expr, sizes)
            case Var() if expr in digits.order:
                return given("counters", counted.setdefault(expr, len(counted)), expr.dtype)
            case Var() if not isinstance(expr, Given):
                number = int(expr.name.removeprefix("result"))
                assert expr is result(number, expr.dtype)
                return given("values", number, expr.dtype)
            case Cast(Cast(inner), dtype) if (
                inner.dtype == dtype and dtype.is_narrow_float and expr.value.dtype.bits == 32
            ):
                return inner if expr.value.dtype.is_float else expr
        return expr

    with_operands, finished = rewriter(as_operand), rewriter(anonymous)
    functions = [Expression(finished(digits(with_operands(body)))) for body in bodies]
    epilogue = Epilogue(
        shape,
        tuple(functions[: len(stores)]),
        tuple(view(*layout(Load(value, tuple(index)))) for value, (index, _) in stores.items()),
        tuple(view(*each) for each in operands),
        tuple(_as_table(tensor(value)) for value in tables),
        tuple(digits.order.index(var) for var in counted),
        sizes=tuple(sizes),
        gathers=len(loads_of(*bodies)) - len(strided),
        instructions=sum(map(_instructions, subexpressions(*(each.body for each in functions)))),
    )
    return epilogue, functions[len(stores) :]


def _instructions(expr: Expr) -> int:
    """For that one node. What reads none of a point's values is mostly shared by a row or a column."""
    if not any(isinstance(each, Given) and each.name == "values" for each in expr.variables):
        return 0
    match expr:
        case Call(name):
            return function(name).instructions
        case Binary("/"):
            return function("coarse_divide").instructions
    return int(isinstance(expr, Binary | Select))


def _is_shuffle(place: Expr, digits: Digits) -> bool:
    """Whether neighbours read the same one of their own few elements, as the pairs of a rotary embedding do.

    A strided operand would be loaded an element at a time. A table is loaded in vectors, and shuffled in registers.
    """
    found, last = (
        indexing.as_strides(digits(place), digits.order),
        indexing.extent(digits.order[-1]) if digits.order else 0,
    )
    return found is not None and last in (2, 4) and found[1][-2:] == (last, 0)


def _outermost_first(tensor: View) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: (tensor.shape[axis] != 1, -hint(tensor.strides[axis])))


def _as_table(tensor: View) -> View:
    return tensor.permute(_outermost_first(tensor)) if tensor.dim() else tensor.view((1,))
