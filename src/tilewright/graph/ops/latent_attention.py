"""Latent attention (MLA): keys and values that a linear layer expands from one narrow head, as in DeepSeek.

For a few queries it is far cheaper to *absorb* that layer: its weight for keys moves to the queries, and its weight for
values to the result. The cache is then read as it is, and never expanded.
"""

from dataclasses import dataclass
from functools import partial

from tilewright.graph.ir import indexing
from tilewright.graph.ir.builder import Builder, is_view
from tilewright.graph.ir.indexing import Index, axes
from tilewright.graph.ir.nodes import Map, Scatter, TemplateCall, Value, source_of
from tilewright.graph.ops.matmul import gemm
from tilewright.ir.expr import ZERO, Const, Expr, Load
from tilewright.ir.simplify import proves as proves_of_indices
from tilewright.ir.simplify import simplify
from tilewright.ir.size import Size, is_symbolic, proves
from tilewright.kernels.flash_attention.scores import WIDEST_HEAD
from tilewright.kernels.gemm.template import Gemm

MOST_QUERIES = 16


@dataclass(frozen=True)
class Absorbed:
    """Attention of `query` to `latent`, which is both key and value, with `further_scores` added. None is scaled."""

    query: Value
    latent: Value
    further_scores: Value | None
    value_weight: Value

    def expanded(self, g: Builder, attended: Value) -> Value:
        return _by_head(g, attended, self.value_weight)


def _by_head(g: Builder, x: Value, weight: Value) -> Value:
    """(batch, heads, queries, K) times each head's (N, K) weight."""
    batch, heads, queries, k = x.sizes
    found = gemm(g, g.reshape(g.permute(x, (1, 0, 2, 3)), (heads, batch * queries, k)), weight)
    return g.permute(g.reshape(found, (heads, batch, queries, weight.sizes[1])), (1, 0, 2, 3))


def _origin(g: Builder, element: Expr) -> Expr:
    """The element of another value that this one is a copy of, through views, concatenations and writes to columns."""
    node = g.definitions.get(source_of(element)) if isinstance(element, Load) else None
    if isinstance(node, Map) and isinstance(opened := simplify(g.opened(element)), Load) and is_view(opened):
        return _origin(g, opened) if source_of(opened).stored == node.output.stored else element
    if not (isinstance(node, Scatter) and node.base and isinstance(element, Load) and not node.further_writes):
        return element
    own, column = axes(node.extents), element.indices[-1]
    if node.extents[:-1] != node.output.sizes[:-1] or node.index[:-1] != own[:-1]:
        return element
    if isinstance(first := simplify(node.index[-1] - own[-1]), Const):
        if proves_of_indices(column >= first) and proves_of_indices(column < first + node.extents[-1]):
            return _origin(g, indexing.at(node.body, node.extents, (*element.indices[:-1], simplify(column - first))))
        if proves_of_indices(column < first) or proves_of_indices(column >= first + node.extents[-1]):
            return _origin(g, Load(node.base, element.indices))
    return element


def absorbed(g: Builder, query: Value, key: Value, value: Value) -> Absorbed | None:
    """If each head's value, and the start of its key, are columns of one GEMM. All heads share the rest of the key."""
    if not (len(query.sizes) == 4 and query.sizes[:2] == key.sizes[:2] == value.sizes[:2]):
        return None
    (batch, heads, queries, width), keys = query.sizes, key.sizes[2]
    if not proves(queries <= MOST_QUERIES) or keys == 1 or is_symbolic(heads, width, value.sizes[3]):
        return None
    of_value = _origin(g, g.read(value, axes(value.sizes)))
    node = g.definitions.get(source_of(of_value)) if isinstance(of_value, Load) else None
    if not (isinstance(node, TemplateCall) and node.template == Gemm(query.stored) and len(node.output.sizes) == 2):
        return None
    (rows, weight), (b, h, t, _) = node.operands, axes(key.sizes)
    rank, own = rows.sizes[1], weight.sizes[0] // heads - value.sizes[3]
    if is_symbolic(rank, own) or not (0 < own <= width and rank <= WIDEST_HEAD):
        return None
    of_key = _origin(g, g.read(key, axes((batch, heads, keys, own))))
    if not (isinstance(of_value, Load) and isinstance(of_key, Load) and of_key.buffer is node.output):
        return None
    row, by_token = of_key.indices[0], set(indexing.variables((b, t)))
    are_apart = row.variables <= by_token and all(
        by_token.isdisjoint(x.indices[1].variables) for x in (of_key, of_value)
    )
    shared_sizes = batch, heads, keys, width - own
    shared = _origin(g, g.read(key, (b, h, t, axes(shared_sizes)[3] + own))) if own < width else ZERO
    if not are_apart or row is not of_value.indices[0] or not shared.variables.isdisjoint(indexing.variables([h])):
        return None

    def weight_of(element: Load, n: Size) -> Value:
        def column(index: Index) -> Expr:
            return indexing.at(element.indices[1], (batch, heads, keys, n), (ZERO, index[0], ZERO, index[1]))

        return g.map((heads, n, rank), query.stored, lambda i: g.opened(g.read(weight, (column(i), i[2]))))

    def of_token(element: Expr, index: Index) -> Expr:
        return indexing.at(element, shared_sizes, (index[0], ZERO, *index[-2:]))

    latent = g.map(
        (batch, 1, keys, rank), query.stored, lambda i: g.opened(g.read(rows, (of_token(row, (*i[:3], ZERO)), i[3])))
    )
    further = None
    if own < width:
        rest = g.view(query, (batch, heads, queries, width - own), lambda i: (*i[:3], i[3] + own))
        shared_keys = g.map((batch, keys, width - own), query.stored, partial(of_token, shared))
        further = gemm(g, g.reshape(rest, (batch, heads * queries, width - own)), shared_keys)
        further = g.reshape(further, (batch, heads, queries, keys))
    start = g.view(query, (batch, heads, queries, own), tuple)
    return Absorbed(
        _by_head(g, start, g.transposed(weight_of(of_key, own))), latent, further, weight_of(of_value, value.sizes[3])
    )
