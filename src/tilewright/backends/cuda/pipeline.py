"""The passes that take a tile program to CUDA, in order.

A kernel is first planned, which says what it needs of the chip. The first variant that fits is then lowered.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.backends.cuda import planner, tma_store
from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.lower import Placement, lower, lower_roles
from tilewright.backends.cuda.mma.selection import select_gemms
from tilewright.backends.cuda.mma.wgmma import WGMMA
from tilewright.backends.cuda.module import CudaModule, CudaOptions
from tilewright.backends.cuda.passes import tma_pipeline
from tilewright.backends.cuda.passes.gemm_waits import place_gemm_waits
from tilewright.backends.cuda.passes.join_gemms import join_gemms
from tilewright.backends.cuda.passes.ping_pong import ping_pong_tiles, ping_pong_warpgroups
from tilewright.backends.cuda.passes.rotation import load_ahead_of_promotions, rotate_loops
from tilewright.backends.cuda.passes.split_k import add_cluster_scratch, split_loop
from tilewright.backends.cuda.resources import consumer_register_limit, register_limit
from tilewright.backends.cuda.schedule import Schedule, describe_overlap, shortage, verify_schedule
from tilewright.backends.cuda.text import LoweredKernel, write_module
from tilewright.backends.cuda.tma_load import can_issue, choose_tma_loads, hand_gathers_to_producer
from tilewright.errors import Remark, ResourceError
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.pass_runner import PassRunner
from tilewright.ir.printer import text
from tilewright.ir.program import MOST_RESIDENT, WARPGROUP, Kernel, Program
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import For, Gemm
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.verify import verify
from tilewright.ir.visit import rewrite, walk
from tilewright.passes import barriers, bounds, normalise
from tilewright.passes.assumptions import assume_regular
from tilewright.passes.divergence import predicate_divergent_branches
from tilewright.passes.forwarding import forward_load_controls
from tilewright.passes.grid_barriers import expand_grid_barriers
from tilewright.passes.interleave import interleave_steps
from tilewright.passes.layout_conversion import stage_conflicts
from tilewright.passes.layout_inference import Layouts, infer_layouts
from tilewright.passes.partial_sums import defer_sums
from tilewright.passes.precision import use_coarse_math
from tilewright.passes.reductions import split_reductions
from tilewright.passes.scans import split_scans
from tilewright.passes.software_pipeline import prefetch_loads
from tilewright.passes.tf32 import mark_tf32_buffers, round_shared_operands
from tilewright.passes.tile_scheduler import schedule_tiles
from tilewright.passes.vector_width import VectorWidths
from tilewright.passes.warp_specialize import Role, split_roles
from tilewright.passes.windowed_conversion import read_through_windows


@dataclass(frozen=True)
class _Variant:
    """One way to compile a kernel. A `windowed` one converts layouts through small windows of shared memory."""

    run: PassRunner
    options: CudaOptions
    scalars: Sequence[Var]
    unaligned: frozenset[Buffer]
    windowed: bool = False
    remarks: list[Remark] = field(default_factory=list)


@dataclass(frozen=True)
class _Plan:
    """`kernel` is the whole. `roles` are its parts, if the program gives its threads roles, and `rank` is split-K's."""

    kernel: Kernel
    layouts: Layouts
    schedule: Schedule
    roles: Sequence[tuple[Role, Layouts]] = ()
    rank: Var | None = None


# ---- A kernel whose schedule is the compiler's ----


def _plan(kernel: Kernel, variant: _Variant) -> _Plan:
    run, options, unaligned, remarks = variant.run, variant.options, variant.unaligned, variant.remarks
    chip, threads, rank = options.chip, kernel.threads, None
    # A TMA store could still be under way at a grid barrier.
    use_subtiles = chip.has(Feature.TMA) and options.choice("subtiles") and kernel.workers is None

    # Rewrites that keep the plain, sequential meaning.
    kernel = run(use_coarse_math, kernel)
    kernel = run(predicate_divergent_branches, kernel)
    kernel = run(normalise.normalise_thread_level_code, kernel)
    kernel = run(forward_load_controls, kernel)
    kernel = run(normalise.fold_clear_into_gemm, kernel)
    if chip.has(Feature.WGMMA) and options.choice("join"):
        kernel = run(join_gemms, kernel, pays=lambda joint: WGMMA.keeps_rows_whole(joint, threads))
        kernel = run(mark_tf32_buffers, kernel)  # The joint buffers are new.
    if chip.has(Feature.CLUSTERS):
        kernel, rank = run(split_loop, kernel, chip.shared_bytes, remarks)

    # Instruction selection and pipelining.
    usable = chip if options.choice("wgmma") else chip.without(Feature.WGMMA)
    kernel, anchors = run(select_gemms, kernel, usable, remarks, options.insert_barriers * options.choice("bf16x6"))
    if use_subtiles:
        kernel = run(tma_store.skip_staging_buffers, kernel, unaligned)
    if options.choice("gather"):
        kernel = run(hand_gathers_to_producer, kernel, options, unaligned)
    by_tma = choose_tma_loads(kernel, options, unaligned, remarks)
    kernel = run(tma_pipeline.sink_loads, kernel, by_tma)
    if by_tma and options.choice("rotate"):
        limit = consumer_register_limit(chip, threads)
        kernel = run(rotate_loops, kernel, by_tma, lambda ops: planner.gemm_registers(ops, anchors) <= limit)
    kernel = run(tma_pipeline.form_tma_pipelines, kernel, by_tma)
    if options.choice("merge"):
        kernel = run(tma_pipeline.merge_small_pipelines, kernel)
    if by_tma and options.choice("rotate"):
        kernel = run(load_ahead_of_promotions, kernel)
    kernel = run(normalise.expand_tile_operations, kernel, keep=by_tma)
    if chip.has(Feature.CP_ASYNC):  # A load that waits for its data gains nothing by being early.
        kernel = run(prefetch_loads, kernel, remarks)
    kernel = run(round_shared_operands, kernel)
    kernel, layouts = _with_layouts(kernel, anchors, variant)

    # The schedule. Epilogue subtiles take shared memory, so they are given up if the kernel does not fit with them.
    candidates = [run(tma_store.store_by_subtiles, kernel, unaligned, remarks), kernel] if use_subtiles else [kernel]
    for kernel in candidates:
        schedule = planner.plan(kernel, layouts, options, split=1 if rank is None else int(rank.high) + 1)
        if schedule.shared_bytes <= chip.shared_bytes:
            break
    return _Plan(kernel, layouts, schedule, rank=rank)


def _lower(plan: _Plan, variant: _Variant) -> LoweredKernel:
    run, options, kernel, schedule = variant.run, variant.options, plan.kernel, plan.schedule
    blocks = schedule.scheduler.blocks(kernel)
    rank = counter("rank", schedule.scheduler.cluster) if plan.rank is None else plan.rank
    place = Placement(counter("block", blocks), Var("block_count", low=1, high=MOST_RESIDENT), rank)

    kernel = _with_barriers(kernel, plan, place, variant)
    if schedule.consumers > 1:
        kernel = run(ping_pong_tiles, kernel)
    elif schedule.stages and kernel.threads > WARPGROUP and options.choice("ping_pong"):
        kernel = run(ping_pong_warpgroups, kernel)
    if options.choice("interleave"):
        kernel = run(interleave_steps, kernel, plan.layouts, register_limit(schedule.threads))
    kernel = _with_masks(kernel, place, variant)

    code = lower(kernel, plan.layouts, schedule, place, options.chip, variant.unaligned)
    notes, remarks = (*schedule.describe(), *describe_overlap(kernel)), tuple(dict.fromkeys(variant.remarks))
    return LoweredKernel(code, schedule, blocks, notes, remarks, kernel.constants, plan.layouts)


# ---- A kernel that specialises its own warps, or orders its threads with its own barriers ----


def _plan_roles(kernel: Kernel, roles: Sequence[Role], variant: _Variant) -> _Plan:
    run, chip = variant.run, variant.options.chip
    shared = [buffer for buffer in kernel.buffers if buffer.scope == "shared"]
    parts = []
    for role in roles:
        own_chip = chip.without(Feature.WGMMA) if role.first % WARPGROUP else chip
        own = run(use_coarse_math, role.kernel, exact=shared)
        own = run(normalise.normalise_thread_level_code, own)
        own, anchors = run(select_gemms, own, own_chip, variant.remarks)
        own = run(normalise.expand_tile_operations, own, keep=())
        own = run(round_shared_operands, own)
        own, layouts = _with_layouts(own, anchors, variant)
        parts.append((replace(role, kernel=own), layouts))
    whole = replace(kernel, body=tuple(stmt for role, _ in parts for stmt in role.kernel.body))
    layouts = {buffer: layout for _, own_layouts in parts for buffer, layout in own_layouts.items()}
    return _Plan(whole, layouts, planner.plan_roles(whole), parts)


def _lower_roles(plan: _Plan, variant: _Variant) -> LoweredKernel:
    schedule, blocks = plan.schedule, plan.schedule.scheduler.blocks(plan.kernel)
    most = MOST_RESIDENT if schedule.scheduler.cooperative else INT32.limits[1]
    place = Placement(counter("block", blocks), Var("block_count", low=1, high=most), counter("rank", 1))
    finished = []
    for role, layouts in plan.roles:
        own = _with_barriers(role.kernel, plan, place, variant)
        finished.append((replace(role, kernel=_with_masks(own, place, variant)), layouts))
    code = lower_roles(finished, schedule, place, variant.options.chip, variant.unaligned)
    threads = ", ".join(str(role.kernel.threads) for role, _ in plan.roles)
    notes = f"roles of {threads} threads, as written", *schedule.scheduler.describe()
    return LoweredKernel(code, schedule, blocks, notes, tuple(dict.fromkeys(variant.remarks)), (), plan.layouts)


# ---- Passes that both kinds take ----


def _with_layouts(kernel: Kernel, anchors: Layouts, variant: _Variant) -> tuple[Kernel, Layouts]:
    """Infers fragment layouts and inserts conversions."""
    run = variant.run
    widths = VectorWidths(variant.unaligned, variant.options.chip.has(Feature.VECTOR_ATOMICS))
    kernel, layouts = run(infer_layouts, kernel, anchors, widths)
    if variant.options.choice("partial_sums"):
        kernel = run(defer_sums, kernel, layouts)
    kernel = run(split_reductions, kernel, layouts)
    kernel = run(split_scans, kernel, layouts)
    if variant.windowed:
        kernel = run(read_through_windows, kernel, layouts, variant.remarks)
    kernel = run(stage_conflicts, kernel, layouts, variant.remarks)
    kernel = run(add_cluster_scratch, kernel, layouts)
    return run(place_gemm_waits, kernel), layouts


def _with_barriers(kernel: Kernel, plan: _Plan, place: Placement, variant: _Variant) -> Kernel:
    """Maps the blocks of the kernel, or of one of its roles, to tiles, and orders its accesses."""
    run, schedule = variant.run, plan.schedule
    kernel = run(schedule_tiles, kernel, schedule.scheduler, place.block, place.block_count)
    kernel = run(barriers.place_proxy_fences, kernel, plan.kernel if plan.roles else kernel)
    return run(barriers.place_barriers, kernel, schedule.packing, everywhere=variant.options.insert_barriers)


def _with_masks(kernel: Kernel, place: Placement, variant: _Variant) -> Kernel:
    kernel = variant.run(bounds.check_bounds, kernel)
    kernel = variant.run(bounds.skip_needless_masks, kernel, Uniformity(kernel))
    verify(kernel, (*variant.scalars, place.block, place.block_count, place.rank))
    return kernel


# ---- Programs ----


def _variants(kernel: Kernel, has_roles: bool, first: _Variant) -> Iterator[tuple[Kernel, _Variant]]:
    """From the fastest to the smallest. BF16x6 and split-K need scratch, and a producer warp its buffers at once."""
    chip = first.options.chip
    if first.options.choice("bf16x6") and any(isinstance(stmt, Gemm) and stmt.exact for stmt in walk(kernel.body)):
        yield kernel, replace(first, remarks=[])
        first = replace(first, options=replace(first.options, schedule=(*first.options.schedule, ("bf16x6", 0))))
    for windowed in (False, True):
        yield kernel, replace(first, windowed=windowed, remarks=[])
        if not has_roles and chip.features & (Feature.TMA | Feature.CLUSTERS):
            unsplit = rewrite(kernel.body, lambda stmt: replace(stmt, split=1) if isinstance(stmt, For) else stmt)
            options = replace(first.options, chip=chip.without(Feature.TMA | Feature.CLUSTERS))
            yield replace(kernel, body=unsplit), replace(first, options=options, windowed=windowed, remarks=[])


def _lower_kernel(kernel: Kernel, first: _Variant) -> LoweredKernel:
    run, options = first.run, first.options
    verify(kernel, first.scalars)
    if kernel.cluster and not options.chip.has(Feature.CLUSTERS):
        message = f"the blocks of `{kernel.name}` work together in clusters, which {options.chip.arch} does not have"
        raise ResourceError(message, kernel.span, help='compile for a chip that does, such as "sm_90a"')
    kernel = run(normalise.simplify_all, kernel)
    if kernel.workers is not None:
        kernel = run(expand_grid_barriers, kernel)
    if options.chip.has(Feature.WGMMA):  # Otherwise all operands pass through registers, and are rounded there.
        kernel = run(mark_tf32_buffers, kernel)
    roles = split_roles(kernel, partial(can_issue, kernel=kernel, options=options, unaligned=first.unaligned))
    lacking = None
    for each, variant in _variants(kernel, bool(roles), first):
        if lacking and variant.options.chip != options.chip:
            message = f"this kernel has no TMA and no split: with them, {lacking.message}"
            variant.remarks.append(Remark(message, each.span))
        plan = _plan_roles(each, roles, variant) if roles else _plan(each, variant)
        if not (lacking := shortage(plan.kernel, plan.schedule, options.chip)):
            verify_schedule(plan.kernel, plan.schedule)
            return _lower_roles(plan, variant) if roles else _lower(plan, variant)
    assert lacking is not None
    raise lacking


def _lower_kernels(run: PassRunner, program: Program, options: CudaOptions) -> tuple[Program, list[LoweredKernel]]:
    program = run(assume_regular, program, options.irregular)
    scalars = [argument for argument in program.arguments if isinstance(argument, Var)]
    unaligned = frozenset(tensor for tensor in program.tensors if program.arguments.index(tensor) in options.irregular)
    return program, [_lower_kernel(kernel, _Variant(run, options, scalars, unaligned)) for kernel in program.kernels]


def lower_kernels(program: Program, options: CudaOptions) -> tuple[Program, list[LoweredKernel]]:
    """The program, with what is known of its strides, and each of its kernels as thread IR."""
    return _lower_kernels(PassRunner(program.name, program, options, text), program, options)


def lower_for_cuda(program: Program, options: CudaOptions) -> CudaModule:
    run = PassRunner(program.name, program, options, text)
    module = write_module(*_lower_kernels(run, program, options), options.chip)
    run.dump("source.cu", module.source)
    return module
