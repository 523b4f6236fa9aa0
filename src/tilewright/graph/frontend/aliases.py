"""Which of a trace's tensors share memory, and when that depends on the strides of its inputs."""

from collections import Counter
from collections.abc import Collection, Sequence

from torch import Tensor, fx

from tilewright.graph.frontend.fx_graph import storages, written_nodes
from tilewright.graph.frontend.layouts import Form, owns_storage
from tilewright.graph.frontend.outline import Source
from tilewright.graph.frontend.recorder import Recorder
from tilewright.ir.size import host_expr
from tilewright.torch_private import FakeTensor


def memory_of(node: fx.Node) -> set[int]:
    return set(storages(node.meta["val"]))


def written_memory(graph: fx.Graph) -> set[int]:
    return {each for node in graph.nodes for operand in written_nodes(node) for each in memory_of(operand)}


def fake_memory(tensors: Sequence[Tensor]) -> list[int]:
    return storages([each for each in tensors if isinstance(each, FakeTensor)])


def find_sources(
    recorder: Recorder, inputs: Sequence[fx.Node], tensors: Sequence[Tensor]
) -> tuple[list[fx.Node], list[Source] | None]:
    """The nodes to compute, and how `tensors` share memory with those, the inputs and the state, if they do."""
    holders, bases, results = Counter(fake_memory(tensors)), dict[int, fx.Node](), dict[fx.Node, int]()
    for node in (node for node in recorder.graph.nodes if isinstance(node.meta["val"], Tensor)):
        bases.setdefault(storages(node.meta["val"])[0], node)

    def computed(tensor: Tensor) -> tuple[str, int]:
        return "result", results.setdefault(recorder.node(tensor), len(results))

    def source(tensor: Tensor) -> Source:
        if not isinstance(tensor, FakeTensor):
            return Source(recorder.watch.find(tensor) or recorder.watch.part_of(tensor))
        [storage] = storages(tensor)
        node, base = bases[storage], bases[storage].meta["val"]
        if node.op != "placeholder" and holders[storage] == 1:
            return Source(computed(tensor))
        outside = ("input", inputs.index(node)) if node in inputs else recorder.state.get(node)
        if tensor is base:
            return Source(outside or computed(base))
        is_dense = outside or owns_storage(base)
        is_as_traced = node not in recorder.inputs or recorder.lies_as_traced(node)
        if recorder.watch.is_symbolic and not is_as_traced:
            recorder.watch.needs_constants("it returns a view of an input that has gaps")
        if tensor.dtype != base.dtype or tensor.is_conj() or not (is_dense and is_as_traced):
            recorder.watch.stop("a result shares memory with another tensor, in a way that a plan cannot repeat")
        shape, strides, offset, _ = Form.of(tensor)
        view = tuple(map(host_expr, shape)), tuple(map(host_expr, strides)), host_expr(offset)
        return Source(outside or computed(base), view)

    sources = list(map(source, tensors))
    is_plain = sources == [Source(("result", position)) for position in range(len(sources))]
    return list(results), None if is_plain else sources


def may_be_an_input(graph: fx.Graph, inputs: Sequence[fx.Node], memory: Collection[int], *, or_copy: bool) -> bool:
    """Whether any of `memory` is an input's. With `or_copy`, if it could be under other strides, as `reshape`'s can."""
    aliases, names = set(inputs), ("view", "clone") if or_copy else ("view",)
    for node in graph.nodes:
        is_view = getattr(node.target, "is_view", False) or getattr(node.target, "_opname", "view") in names
        if is_view and aliases.intersection(node.all_input_nodes[:1]):
            aliases.add(node)
    return any(not memory_of(node).isdisjoint(memory) for node in aliases)
