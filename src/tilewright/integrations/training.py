"""Training, for both doors: AOTAutograd differentiates one of Dynamo's graphs, and each half becomes a plan."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from tilewright.graph.frontend import differentiable
from tilewright.graph.pipeline import Settings
from tilewright.graph.training.aten_graphs import descendants, is_mutation, is_random, reached, results_of
from tilewright.graph.training.changing_inputs import Roles, updated_inputs
from tilewright.graph.training.data_writes import (
    keeping_versions,
    restore_versions,
    set_assigned_values_apart,
    silent_writes,
)
from tilewright.graph.training.floats import specialise_pinned_floats
from tilewright.graph.training.gelu import fold_gelus
from tilewright.graph.training.halves import Half
from tilewright.graph.training.padded_rows import gains_from_padding, pass_padded_gradients
from tilewright.graph.training.partition import partition
from tilewright.graph.training.rerun import UPDATES_WHAT_IT_READS, Rerun, inner_results, versions_of
from tilewright.graph.training.rewrites import decompositions
from tilewright.graph.training.saved_results import watch_saved_results
from tilewright.torch_private import (
    RestartAnalysis,
    TracingContext,
    aot_autograd,
    functorch_config,
    next_sequence_number,
    pytree,
)

_CONFIG = {
    "donated_buffer": False,  # We never write a saved tensor, and AOTAutograd would refuse `retain_graph` for nothing.
    "enable_autograd_cache": False,
}


def needs_gradients(graph: fx.GraphModule) -> bool:
    """Whether autograd records any operator of one of Dynamo's graphs."""
    calls = (node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder")
    tensors = (each for each in pytree.tree_leaves(list(calls)) if isinstance(each, Tensor))
    return any(each.grad_fn is not None or (each.requires_grad and torch.is_grad_enabled()) for each in tensors)


class TrainedGraph:
    """Is called like Dynamo's graph. Its `engines` are its forward and, once that has been needed, its backward."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], settings: Settings) -> None:
        self.engines: list[Half] = []
        self.plain, self._settings = _copied(graph), settings
        self._visible: int | None = None
        self.unrepeatable = ""  # Why the forward cannot be run a second time.
        self._compiled: Callable[..., Any] | None = None
        self._roles, self.inner_results = _roles(graph, examples), inner_results(graph.graph)
        self._silent_tensors: list[int] = []  # The positions among the tensors of those that it changes silently.
        self._tensors = [k for k, each in enumerate(examples) if isinstance(each, Tensor)]
        set_assigned_values_apart(graph)
        specialise_pinned_floats(graph)
        fold_gelus(graph)
        differentiable.substitute(graph)
        compile_both = aot_autograd(
            fw_compiler=partial(self._half, is_forward=True),
            bw_compiler=partial(self._half, is_forward=False),
            partition_fn=self._partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
        try:
            with functorch_config.patch(_CONFIG):
                self._compiled = compile_both(graph, examples)
        except (RestartAnalysis, Warning):
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:300]
            warnings.warn(f"a graph runs in PyTorch, because differentiating it raised {reason!r}", stacklevel=2)

    def _partition(self, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        self._visible, nodes = num_fwd_outputs, joint.graph.nodes
        updated = descendants(node.args[0] for node in nodes if is_mutation(node))
        results = [x for x in results_of(joint.graph)[:num_fwd_outputs] if isinstance(x, fx.Node)]
        if any(map(is_random, nodes)):
            self.unrepeatable = "it draws random numbers"
        elif any(each in updated for each in results):
            self.unrepeatable = UPDATES_WHAT_IT_READS
        silently = {k: self._roles.silently[k] for k in updated_inputs(joint.graph) & self._roles.silently.keys()}
        self._roles, self._silent_tensors = (
            replace(self._roles, silently=silently),
            [*map(self._tensors.index, silently)],
        )
        return partition(joint, inputs, self._roles, num_fwd_outputs=num_fwd_outputs, **options)

    def _half(self, graph: fx.GraphModule, _examples: Sequence[Any], *, is_forward: bool) -> Callable[..., Any]:
        if (visible := self._visible) is None:
            # No result needs a gradient, so this is the only half. Yet its updates are tagged as the backward's.
            visible = len(results_of(graph.graph))
            for node in graph.graph.nodes:
                node.meta.pop("partitioner_tag", None)
        elif is_forward:
            # With no list, AOTAutograd refuses `retain_graph` once a backward has run without it.
            TracingContext.get().fw_metadata.bw_donated_idxs = []
        self.engines.append(half := Half(graph, self._settings, visible if is_forward else None))

        def run(arguments: list[Any]) -> Sequence[Any]:
            results = half(arguments)
            if is_forward and self._roles.silently:
                restore_versions()
            return results

        vars(run)["_boxed_call"] = True  # AOTAutograd then passes a list, and keeps no reference to what is in it.
        return run

    def run(self, *arguments: Any) -> Any:
        if self._compiled is None:
            return self.plain(*arguments)
        inputs = [each for each in arguments if isinstance(each, Tensor)]
        start, versions = next_sequence_number(), versions_of(inputs)
        if silently := self._roles.silently:
            with keeping_versions([arguments[position] for position in silently]):
                results = self._compiled(*arguments)
        else:
            results = self._compiled(*arguments)
        if (node := _compiled_node(results, start) or _compiled_node(inputs, start)) is not None:
            tensors = [each for each in results if isinstance(each, Tensor)]
            if all(type(each) is Tensor for each in tensors):
                watch_saved_results(node, tensors)
                node.set_materialize_grads(False)  # A result that the loss ignores then costs the backward nothing.
                if any(
                    x.is_contiguous() and gains_from_padding(x.shape, x.dtype) for x in tensors if x.grad_fn is node
                ):
                    pass_padded_gradients(node)
            node.register_hook(Rerun(self, node, arguments, inputs, versions, self._silent_tensors, results))
        return results

    def leave_to_pytorch(self, need: str) -> None:
        if self._compiled is not None:
            self._compiled = None
            warnings.warn(f"a graph runs in PyTorch from now on, because {need} is needed", stacklevel=2)


def _roles(graph: fx.GraphModule, examples: Sequence[Any]) -> Roles:
    def is_fleeting(tensor: Tensor) -> bool:
        is_held = isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")
        return not is_held and (tensor.requires_grad or tensor.dtype in (torch.int64, torch.int32, torch.bool))

    tensors = {k: each for k, each in enumerate(examples) if isinstance(each, Tensor)}
    parameters = {k for k, each in tensors.items() if isinstance(each, torch.nn.Parameter)}
    silently = {k: how for k, how in silent_writes(graph.graph).items() if not tensors[k].is_inference()}
    return Roles(parameters, {k for k, each in tensors.items() if is_fleeting(each)}, silently)


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    """With graphs of its own, and the same tensors."""
    found = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, child in found.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(found, name, _copied(child))
    return found


def _compiled_node(tensors: Sequence[Any], start: int) -> Any:
    """AOTAutograd's node in the autograd graph. Only views and copies that were made since `start` can follow it."""

    def is_new(node: Any) -> bool:
        return node is not None and start <= node._sequence_nr() < next_sequence_number()

    def earlier(node: Any) -> list[Any]:
        return [] if isinstance(node, BackwardCFunction) else [x for x, _ in node.next_functions if is_new(x)]

    last: Any = filter(is_new, (each.grad_fn for each in tensors if isinstance(each, Tensor)))
    return next((node for node in reached(last, earlier) if isinstance(node, BackwardCFunction)), None)
