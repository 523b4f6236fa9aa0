"""Rewrites a trace whose in-place operators show through other views, so that each makes a new value instead."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from tilewright.graph.frontend.fx_graph import Trace, has_plain_updates
from tilewright.torch_private import use_lazy_graph_module


class _Replay(nn.Module):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.interpreter = fx.Interpreter(nn.Module(), garbage_collect_values=False, graph=graph)
        self.interpreter.extra_traceback = False

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.interpreter.run(*tensors, enable_io_processing=False)


def functionalized(trace: Trace) -> Trace:
    """Ends the graph. `torch.export` does the rewriting, which takes longer than the trace did."""
    trace.graph.output([*trace.results, *trace.updates.values()])
    if has_plain_updates(trace.graph):
        return trace
    placeholders = trace.graph.find_nodes(op="placeholder")
    fakes = [node.meta["val"] for node in placeholders]
    examples = [
        trace.state[node][1].detach()
        if node in trace.state
        else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        for node, x in zip(placeholders, fakes, strict=True)
    ]
    examples = [_unshared(each, examples) for each in examples]
    # Writing the graph out as Python would take a fifth of the time.
    with use_lazy_graph_module(True), warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.export.export(_Replay(trace.graph), tuple(examples), strict=False).run_decompositions({})
    signature, new = program.graph_signature, program.graph.find_nodes(op="placeholder")
    given = [node for node, spec in zip(new, signature.input_specs, strict=True) if spec.kind == InputKind.USER_INPUT]
    moved, named = dict(zip(placeholders, given, strict=True)), {node.name: node for node in given}
    state = {moved[node]: each for node, each in trace.state.items()}
    found = Trace(program.graph, [moved[node] for node in trace.inputs], state, [], {})
    returned: Any = program.graph.output_node().args[0]
    for node, spec in zip(returned, signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            found.results.append(node)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            found.updates[named[str(spec.target)]] = node
    assigned = found.results[len(trace.results) :]
    found.updates.update({moved[node]: new for node, new in zip(trace.updates, assigned, strict=True)})
    return replace(found, results=found.results[: len(trace.results)])


def _unshared(tensor: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    """The trace took all its placeholders to have memory of their own, and so must export."""
    storage = tensor.untyped_storage()
    is_whole = not tensor.storage_offset() and storage.nbytes() <= tensor.numel() * tensor.itemsize
    if is_whole and sum(each.untyped_storage()._cdata == storage._cdata for each in others) == 1:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
