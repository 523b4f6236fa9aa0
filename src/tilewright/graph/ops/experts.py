"""Mixtures of experts: a linear layer in which each row has its own weight.

The GEMM's result lies in the routing's slots, and the operator's is a gather of it. When the next layer reads that
with the same routing, the gather and the routing cancel. So what stands between the two, such as a gate,
is computed on the slots, where it can be the first GEMM's epilogue.
"""

from dataclasses import dataclass
from functools import cache, partial
from operator import add

import torch
from torch import Tensor

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Fake, Map, Reduce, TemplateCall, Value, loads_of, source_of
from tilewright.graph.ops.gathers import are_ranks_below, check_indices, clamped
from tilewright.graph.ops.quantized import dequantize
from tilewright.graph.ops.registry import expect, expect_shape, lowers, require
from tilewright.graph.ops.scalars import tree
from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.expr import Expr, Load, cast, const, maximum, select
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, constant, is_narrow, product, proves
from tilewright.ir.visit import substitute
from tilewright.kernels.experts.heuristics import STREAMED, tile_height
from tilewright.kernels.experts.routing import MOST_EXPERTS, Routing
from tilewright.kernels.experts.template import ExpertGemm
from tilewright.language.core.formats import WeightFormat

MOST_UNROLLED = 12  # Choices of a token whose sum is written out, so that it fuses with what reads it.
FEW_TOKENS = 16
_COMBINING = {"sum": add, "max": maximum}
DEEPEST_SEARCH = 16  # Maps between two of the experts' GEMMs.


@torch.library.custom_op("tilewright::expert_linear", mutates_args=())
def expert_linear(x: Tensor, weight: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
    """Each row of `x` times the (N, K) weight of its expert, plus its bias. An expert that is missing is clamped."""
    out, experts = x.new_empty((len(x), weight.shape[1])), experts.clamp(0, len(weight) - 1)
    for expert in experts.unique().tolist():
        out[experts == expert] = x[experts == expert] @ weight[expert].T
    return out if bias is None else out.add_(bias[experts])


@expert_linear.register_fake
def _result(x: Tensor, weight: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]))


@torch.library.custom_op("tilewright::quantized_expert_linear", mutates_args=())
def quantized_expert_linear(
    x: Tensor, codes: Tensor, scales: Tensor, format: str, experts: Tensor, bias: Tensor | None
) -> Tensor:
    found: Tensor = expert_linear(x, dequantize(codes, scales, format, x.shape[1], x.dtype), experts, bias)
    return found


@quantized_expert_linear.register_fake
def _quantized_result(
    x: Tensor, codes: Tensor, scales: Tensor, format: str, experts: Tensor, bias: Tensor | None
) -> Tensor:
    return x.new_empty((x.shape[0], codes.shape[1]))


@torch.library.custom_op("tilewright::combine_experts", mutates_args=())
def combine_experts(results: Tensor, weights: Tensor, chosen: Tensor, count: int) -> Tensor:
    """Sums each token's `results`, (tokens, k, width), by their weights. Expert `count` stands for none."""
    wide = results.to(torch.promote_types(results.dtype, torch.float32))
    terms = torch.where(chosen[..., None] < count, wide * weights[..., None], 0)
    return terms.sum(1).to(results.dtype)


@combine_experts.register_fake
def _combined(results: Tensor, weights: Tensor, chosen: Tensor, count: int) -> Tensor:
    return results.new_empty((results.shape[0], results.shape[2]))


@dataclass(frozen=True)
class _Slots:
    """Each slot's expert and row, and each row's slot. Where rows are streamed, they are the slots."""

    height: Size
    experts: Value
    rows: Value | None = None
    slots: Value | None = None

    @staticmethod
    def of(g: Builder, chosen: Value, count: int, element_bytes: int) -> "_Slots":
        height = tile_height(chosen.sizes[0], count, element_bytes, g.machine)
        if isinstance(height, int) and height == STREAMED:
            return _Slots(height, chosen)
        rows, experts, slots = g.call(Routing(count, height), chosen)
        return _Slots(height, experts, rows, slots)

    def row_of(self, g: Builder, slot: Expr) -> Expr:
        """Padding stands for the first row."""
        return (
            slot if self.rows is None or self.slots is None else clamped(g.read(self.rows, [slot]), *self.slots.sizes)
        )

    def slot_of(self, g: Builder, row: Expr) -> Expr:
        return row if self.slots is None else simplify(clamped(g.read(self.slots, [row]), *self.experts.sizes))


def _in_slots(g: Builder, x: Value, routed: _Slots) -> Value | None:
    """`x` with a row for each slot, if it is an elementwise function of results that lie in those slots."""
    if routed.slots is None:
        return None
    index, sizes = axes(x.sizes), (*routed.experts.sizes, x.sizes[1])
    slot_of_row, [slot], names = routed.slot_of(g, index[0]), indexing.variables(axes(sizes[:1], "slot")), list[str]()

    @cache
    def traced(expr: Expr, depth: int) -> Expr:
        if not isinstance(expr, Load):
            return expr.with_operands(tuple(traced(each, depth) for each in expr.operands)) if expr.buffers else expr
        node = g.definitions.get(source_of(expr))
        if isinstance(node, Map) and depth < DEEPEST_SEARCH:
            opened = traced(g.opened(expr), depth + 1)
            if slot in opened.variables or set(index) <= expr.variables:  # Or it has rows, as a gathered bias does.
                names.append(node.output.name)
                return opened
        is_result = isinstance(node, TemplateCall) and isinstance(node.template, ExpertGemm)
        return Load(expr.buffer, (slot, *expr.indices[1:])) if is_result and expr.indices[0] is slot_of_row else expr

    body, own = traced(g.read(x, index), 0), axes(sizes)[0]
    if slot not in body.variables or not indexing.is_compact(body):
        return None
    row = {index[0]: cast(routed.row_of(g, own), index[0].dtype)}

    def by_slot(load: Load) -> Expr:
        """What is one number for each row is looked up once, in the routing's epilogue."""
        return g.read(g.map(sizes[:1], source_of(load).stored, lambda _: substitute(load, row)), [own])

    body = substitute(body, {x: by_slot(x) for x in loads_of(body) if x.variables == row.keys()})
    body = substitute(body, {slot: own, **row})
    found = g.map(sizes, x.stored, lambda _: body)
    if isinstance(node := g.definitions[found], Map):
        node.inlined = tuple(dict.fromkeys(names))
    return found


def _picks_rows(element: Load, x: Value) -> bool:
    source, k = source_of(element), axes(x.sizes)[1]
    is_row = element.indices[-1:] == (k,) and all(k not in each.variables for each in element.indices[:-1])
    return is_row and (source.sizes[-1], source.stored) == (x.sizes[1], x.stored)


def _as_gather(g: Builder, x: Value, routed: _Slots) -> list[Value]:
    """A matrix, and each slot's row of it unless that is obvious. Rows that are only repeated or picked are read where
    they lie."""
    (row, k), matrix = axes(x.sizes), x
    for element in (read := g.read(x, (row, k)), g.opened(read)):
        if isinstance(element, Load) and _picks_rows(element, x):
            source = source_of(element)
            row = indexing.offset(element.indices[:-1], source.sizes[:-1])
            matrix = g.reshape(source, (product(source.sizes[:-1]), x.sizes[1]))

    def row_in_matrix(index: Index) -> Expr:
        found = cast(indexing.at(row, x.sizes[:1], (routed.row_of(g, index[0]),)), INT32)
        return found if routed.rows is None else select(g.read(routed.rows, index) < 0, const(-1, INT32), found)

    is_in_order = row is axes(x.sizes)[0] and matrix.sizes == x.sizes
    if routed.rows is None and (is_in_order or matrix.sizes[:1] == (1,)):
        return [matrix]
    return [matrix, g.map(routed.experts.sizes, torch.int32, row_in_matrix)]


def can_route(x: Value, weight: Value) -> bool:
    are_floats = x.dtype == FLOAT32 and x.stored.itemsize > 1
    return bool(are_floats and weight.elements and weight.sizes[0] <= MOST_EXPERTS and is_narrow(x.sizes[0]))


def routed_gemm(
    g: Builder, x: Value, chosen: Value, *weight: Value, packing: WeightFormat | None = None, bias: Value | None = None
) -> Value:
    """As `expert_linear`. The weight is one tensor, or the two of its `packing`."""
    count, n, _ = map(constant, weight[0].sizes)
    require(can_route(x, weight[0]), f"of its sizes, or its dtype, {x.stored}")
    expect(chosen.dtype.kind == "int" and (packing or x.stored == weight[0].stored))
    routed = _Slots.of(g, chosen, count, x.stored.itemsize)
    if bias is not None:
        expect_shape(bias.sizes, (count, n))
    a, *rows = [slots] if (slots := _in_slots(g, x, routed)) else _as_gather(g, x, routed)
    template = ExpertGemm(routed.height, bool(rows), packing, has_bias=bias is not None)
    [found] = g.call(template, a, routed.experts, *weight, *filter(None, [bias]), *rows)
    return g.map((x.sizes[0], n), x.stored, lambda index: g.read(found, (routed.slot_of(g, index[0]), index[1])))


@lowers("tilewright.expert_linear")
def lower_expert_linear(g: Builder, result: Fake, x: Value, weight: Value, experts: Value, bias: Value | None) -> Value:
    expect_shape(x.sizes, (*experts.sizes, weight.sizes[2]))
    return routed_gemm(g, x, experts, weight, bias=bias)


@lowers("tilewright.quantized_expert_linear")
def lower_quantized(
    g: Builder, result: Fake, x: Value, codes: Value, scales: Value, format: str, experts: Value, bias: Value | None
) -> Value:
    expect_shape(x.sizes[:1], experts.sizes)
    return routed_gemm(g, x, experts, codes, scales, packing=WeightFormat.parse(format), bias=bias)


def _written_out(g: Builder, element: Expr, k: int) -> Expr:
    """An element of the routing weights, with the sums and maxima over a token's `k` choices as plain arithmetic."""

    @cache
    def of(expr: Expr, depth: int) -> Expr:
        if not isinstance(expr, Load):
            return expr.with_operands(tuple(of(each, depth) for each in expr.operands)) if expr.buffers else expr
        node = g.definitions.get(source_of(expr)) if depth < DEEPEST_SEARCH else None
        if isinstance(node, Reduce) and node.extents == (k,) and node.combiner in _COMBINING:
            terms = (indexing.at(node.body, node.domain, (*expr.indices, const(j))) for j in range(k))
            return tree(_COMBINING[node.combiner], [of(each, depth + 1) for each in terms])
        return of(g.opened(expr), depth + 1) if isinstance(node, Map) and node.output.sizes[-1:] == (k,) else expr

    return of(element, 0)


@lowers("tilewright.combine_experts")
def lower_combine(g: Builder, result: Fake, results: Value, weights: Value, chosen: Value, count: int) -> Value:
    """Each token gathers its own results, so there are no atomics, and the order of the sum is fixed.

    For a few tokens, normalising their weights again for each column costs less than a launch that does it once.
    """
    require(results.dtype == FLOAT32 and results.elements, f"its results are empty or a {results.stored}")
    expect_shape(weights.sizes, chosen.sizes)
    check_indices(g, chosen, 0, count + 1)
    all_exist, k = are_ranks_below(g, chosen, count), constant(results.sizes[1])
    are_few = k <= MOST_UNROLLED and proves(results.sizes[0] <= FEW_TOKENS)

    def term(index: Index, place: Index) -> Expr:
        choice = index[0], *place
        weight = _written_out(g, g.read(weights, choice), k) if are_few else g.read(weights, choice)
        found = g.read(results, (*choice, index[1])) * cast(weight, FLOAT32)
        return found if all_exist else select(g.read(chosen, choice) < count, found, const(0, FLOAT32))

    if k > MOST_UNROLLED:
        return g.map(result.shape, result.dtype, partial(g.read, g.reduce("sum", result.shape, (k,), term)))
    return g.map(result.shape, result.dtype, lambda index: tree(add, [term(index, (const(j),)) for j in range(k)]))
