"""From a trace to a plan, step by step."""

import gc
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from tilewright.graph import shape_caches
from tilewright.graph.codegen.autotune import Tuner
from tilewright.graph.codegen.kernel_set import KernelSet
from tilewright.graph.codegen.lowering import lower
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.plan_cache import PlanEntry
from tilewright.graph.codegen.recorder import Foresee, Recorder
from tilewright.graph.codegen.steps import Steps
from tilewright.graph.frontend.capture import Door
from tilewright.graph.frontend.fingerprint import fingerprint
from tilewright.graph.frontend.fx_graph import Trace
from tilewright.graph.frontend.importer import import_program
from tilewright.graph.frontend.layouts import Form
from tilewright.graph.ir.builder import Builder
from tilewright.graph.ir.nodes import Graph
from tilewright.graph.ir.printer import text
from tilewright.graph.ir.verify import verify
from tilewright.graph.passes.attention import drop_unused_log_sum_exps, fuse_attention
from tilewright.graph.passes.column_sums import fuse_column_sums
from tilewright.graph.passes.concat import join_in_place
from tilewright.graph.passes.draws import merge_reservations
from tilewright.graph.passes.extrema import round_beside_extrema
from tilewright.graph.passes.fusion import fuse
from tilewright.graph.passes.gathered_weights import route_gathered_weights
from tilewright.graph.passes.gemm_scales import hoist_gemm_scales
from tilewright.graph.passes.gemm_segments import form_gemm_segments
from tilewright.graph.passes.horizontal_fusion import fuse_gemms_horizontally
from tilewright.graph.passes.inline import inline_maps
from tilewright.graph.passes.layout import choose_layouts
from tilewright.graph.passes.linear_cross_entropy import fuse_linear_cross_entropy
from tilewright.graph.passes.multi_tensor import batch_pointwise, pair_reductions
from tilewright.graph.passes.partial_reductions import fuse_partial_reductions
from tilewright.graph.passes.row_norms import fuse_row_norms
from tilewright.graph.passes.stacked_projections import split_stacked_projections
from tilewright.graph.passes.upsampled_conv import fold_upsampling_into_convs
from tilewright.graph.passes.weight_layout import gather_weight_copies
from tilewright.ir.pass_runner import PassRunner
from tilewright.ir.shape_env import SizesChanged
from tilewright.ir.size import product
from tilewright.kernels.core.device import Machine
from tilewright.torch_private import pytree

_NODES_PER_KERNEL = 4  # A guess, which only decides whether workers start before the kernels are known.
_PLANS_AT_START, _plans_made = 4, itertools.count()
_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with a few hundred. More are the user's, and must stay frozen.


@dataclass(frozen=True)
class Settings:
    target: str
    tune: bool = False
    door: Door = "engine"


def schedule(graph: Graph, machine: Machine, settings: Settings, foresee: Foresee | None = None) -> Steps:
    run = PassRunner("graph", graph, (machine, settings), text, verify)
    graph = run(fuse_attention, graph, machine)
    graph = run(route_gathered_weights, graph, machine)
    graph = run(hoist_gemm_scales, graph, machine)
    graph = run(fold_upsampling_into_convs, graph, machine)
    graph = run(fuse_gemms_horizontally, graph)
    graph = run(fuse_linear_cross_entropy, graph, machine)
    graph = run(merge_reservations, graph)
    graph = run(split_stacked_projections, graph, machine)
    graph = run(round_beside_extrema, graph, machine)
    graph = run(inline_maps, graph)
    graph = run(drop_unused_log_sum_exps, graph)
    graph = run(choose_layouts, graph, machine)
    graph = run(gather_weight_copies, graph)
    graph = run(form_gemm_segments, graph, machine)
    graph = run(join_in_place, graph)
    groups = run(fuse, graph, machine)
    groups = run(fuse_partial_reductions, groups, graph, machine)
    groups = run(fuse_column_sums, groups, graph, machine)
    groups = run(fuse_row_norms, groups, graph, machine)
    groups = run(batch_pointwise, groups, graph)
    groups = run(pair_reductions, groups, graph)
    return run(lower, graph, groups, Recorder(machine, Tuner(machine) if settings.tune else None, foresee))


def _age_new_objects() -> None:
    """Moves them to the oldest generation, in one pass over them and not in one for each of the young ones.

    Even that pass is an eighth of a warm start. So a process's first plans are moved unseen, with their garbage.
    """
    if next(_plans_made) < _PLANS_AT_START and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()
    else:
        gc.collect(1)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects that stay alive, and the collector would go through them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        shape_caches.trim()
        if was_enabled:
            _age_new_objects()
            gc.enable()


def _lowered(
    trace: Trace, machine: Machine, settings: Settings, foresee: Foresee | None
) -> tuple[Steps, Sequence[torch.device]]:
    """A lowering that pins a size, such as a head's width, starts it all again with one symbol fewer."""
    if (env := trace.env) is None:
        imported = import_program(trace, Builder(machine))
        return schedule(imported.graph, machine, settings, foresee), imported.result_devices
    fakes = pytree.tree_leaves([node.meta.get("val") for node in trace.graph.nodes])
    env.choose_index_width(product(Form.of(each).shape) for each in fakes if isinstance(each, torch.Tensor))
    while True:
        with suppress(SizesChanged), env.settled():
            imported = import_program(trace, Builder(machine))
            steps = schedule(imported.graph, machine, settings, foresee)
            return replace(steps, symbols=env.sources, guards=env.guards), imported.result_devices


def make_plan(trace: Trace, machine: Machine, settings: Settings) -> Plan:
    """Only the kernels for the traced shape are built."""
    sizes = {} if trace.env is None else trace.env.examples
    key = fingerprint(trace, machine, settings, machine.allows_tf32(), machine.allows_tf32(convolution=True))
    entry = PlanEntry(key, sizes, [x for _, x in trace.state.values()], machine)
    early = KernelSet(machine.target)
    if (plan := entry.load()) is None:
        with early.building_early(len(trace.graph.nodes) // _NODES_PER_KERNEL) as foresee:
            plan = entry.new(*_lowered(trace, machine, settings, foresee))
    plan.build_for(sizes)
    return plan
