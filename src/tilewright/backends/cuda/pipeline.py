"""The passes that take a tile program to CUDA, in order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.backends.cuda import planner, tma_store
from tilewright.backends.cuda.chips import Feature
from tilewright.backends.cuda.lower import Placement, lower, lower_roles
from tilewright.backends.cuda.mma.selection import keeps_rows_whole, select_gemms
from tilewright.backends.cuda.module import CudaModule, CudaOptions
from tilewright.backends.cuda.passes import overlap, tma_pipeline
from tilewright.backends.cuda.passes.join_gemms import join_gemms
from tilewright.backends.cuda.passes.split_k import add_cluster_scratch, split_loop
from tilewright.backends.cuda.resources import consumer_register_limit, register_limit
from tilewright.backends.cuda.schedule import Schedule, check_schedule
from tilewright.backends.cuda.text import LoweredKernel, write_module
from tilewright.backends.cuda.tma_load import can_issue, choose_tma_loads
from tilewright.errors import Remark, ResourceError
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.pass_runner import PassRunner
from tilewright.ir.printer import text
from tilewright.ir.program import WARPGROUP, Kernel, Program
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import For
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.verify import verify
from tilewright.ir.visit import rewrite
from tilewright.passes import barriers, bounds, normalise
from tilewright.passes.assumptions import assume_regular
from tilewright.passes.divergence import open_divergent_branches
from tilewright.passes.forwarding import forward_steering_values
from tilewright.passes.interleave import interleave_steps
from tilewright.passes.layout_conversion import stage_conflicts
from tilewright.passes.layout_inference import Layouts, infer_layouts
from tilewright.passes.partial_sums import defer_lane_sums
from tilewright.passes.precision import use_coarse_math
from tilewright.passes.reductions import split_reductions
from tilewright.passes.scans import split_scans
from tilewright.passes.software_pipeline import prefetch_loads
from tilewright.passes.tf32 import mark_tf32_buffers, round_shared_operands
from tilewright.passes.tile_scheduler import MOST_RESIDENT, walk_tiles
from tilewright.passes.warp_specialize import Role, split_roles
from tilewright.passes.windowed_conversion import read_through_windows


def _with_layouts(
    run: PassRunner, kernel: Kernel, anchors: Layouts, options: CudaOptions, remarks: list[Remark]
) -> tuple[Kernel, Layouts]:
    """Infers fragment layouts and inserts conversions."""
    kernel, layouts = run(infer_layouts, kernel, anchors)
    kernel = run(split_reductions, kernel, layouts)
    kernel = run(split_scans, kernel, layouts)
    if options.use_windows:
        kernel = run(read_through_windows, kernel, layouts, remarks)
    kernel = run(stage_conflicts, kernel, layouts, remarks)
    if options.choice("partial_sums"):
        kernel = run(defer_lane_sums, kernel, layouts)
    kernel = run(add_cluster_scratch, kernel, layouts)
    return run(overlap.place_gemm_waits, kernel), layouts


def _with_barriers(
    run: PassRunner, kernel: Kernel, whole: Kernel, schedule: Schedule, place: Placement, options: CudaOptions
) -> Kernel:
    """Gives the kernel, or that role of the `whole`, its tiles, and orders its accesses."""
    kernel = run(walk_tiles, kernel, schedule.walk, place.block, place.block_count)
    kernel = run(barriers.place_proxy_fences, kernel, whole)
    return run(barriers.place_barriers, kernel, schedule.packing, everywhere=options.insert_barriers)


def _with_masks(run: PassRunner, kernel: Kernel, scalars: Sequence[Var], place: Placement) -> Kernel:
    kernel = run(bounds.check_bounds, kernel)
    kernel = run(bounds.skip_needless_masks, kernel, Uniformity(kernel))
    verify(kernel, (*scalars, place.block, place.block_count, place.rank))
    return kernel


def _lower_scheduled(
    run: PassRunner, kernel: Kernel, scalars: Sequence[Var], unaligned: frozenset[Buffer], options: CudaOptions
) -> LoweredKernel:
    """A kernel whose schedule is the compiler's."""
    chip, threads = options.chip, kernel.threads
    use_subtiles = chip.has(Feature.TMA) and options.choice("subtiles")
    remarks: list[Remark] = []

    # Rewrites that keep the plain, sequential meaning.
    kernel = run(use_coarse_math, kernel)
    kernel = run(open_divergent_branches, kernel)
    kernel = run(normalise.settle_thread_level_code, kernel)
    kernel = run(forward_steering_values, kernel)
    kernel = run(normalise.fold_clear_into_gemm, kernel)
    if chip.has(Feature.WGMMA) and options.choice("join"):
        kernel = run(join_gemms, kernel, pays=lambda joint: keeps_rows_whole(joint, threads))
        kernel = run(mark_tf32_buffers, kernel)  # The joint buffers are new.
    kernel, rank = run(split_loop, kernel, chip.shared_bytes, remarks) if chip.has(Feature.CLUSTERS) else (kernel, None)

    # Instructions, and who loads what.
    kernel, anchors = run(select_gemms, kernel, options, remarks)
    if use_subtiles:
        kernel = run(tma_store.skip_staging_buffers, kernel, unaligned)
    streamed = choose_tma_loads(kernel, options, unaligned, remarks)
    kernel = run(tma_pipeline.sink_loads, kernel, streamed)
    if streamed and options.choice("rotate"):
        limit = consumer_register_limit(chip, threads)
        kernel = run(overlap.rotate_loops, kernel, streamed, lambda ops: planner.gemm_registers(ops, anchors) <= limit)
    kernel = run(tma_pipeline.form_tma_pipelines, kernel, streamed)
    kernel = run(normalise.expand_tile_operations, kernel, keep=streamed)
    kernel = run(prefetch_loads, kernel, remarks)
    kernel = run(round_shared_operands, kernel)
    kernel, layouts = _with_layouts(run, kernel, anchors, options, remarks)

    # The schedule. Slabs take shared memory, so they are given up if nothing else fits.
    candidates = [run(tma_store.store_by_subtiles, kernel, unaligned, remarks), kernel] if use_subtiles else [kernel]
    for kernel in candidates:
        schedule = planner.plan(kernel, layouts, options, split=1 if rank is None else int(rank.high) + 1)
        if schedule.shared_bytes <= chip.shared_bytes:
            break
    check_schedule(kernel, schedule, options)
    blocks = schedule.walk.blocks(kernel)
    rank = counter("rank", schedule.walk.cluster) if rank is None else rank
    place = Placement(counter("block", blocks), Var("block_count", low=1, high=MOST_RESIDENT), rank)
    kernel = _with_barriers(run, kernel, kernel, schedule, place, options)
    if schedule.consumers > 1:
        kernel = run(overlap.ping_pong_tiles, kernel)
    elif streamed and threads > WARPGROUP and options.choice("ping_pong"):
        kernel = run(overlap.ping_pong_warpgroups, kernel)
    if options.choice("interleave"):
        kernel = run(interleave_steps, kernel, layouts, register_limit(schedule.threads))

    kernel = _with_masks(run, kernel, scalars, place)
    code = lower(kernel, layouts, schedule, place, chip, unaligned)
    notes = (*schedule.describe(), *overlap.describe(kernel))
    return LoweredKernel(code, schedule, blocks, notes, tuple(dict.fromkeys(remarks)), kernel.constants, layouts)


def _lower_to_fit(
    run: PassRunner, kernel: Kernel, scalars: Sequence[Var], unaligned: frozenset[Buffer], options: CudaOptions
) -> LoweredKernel:
    """A split needs scratch, and a producer its buffers from the start. Neither may be why a kernel does not fit."""
    try:
        return _lower_scheduled(run, kernel, scalars, unaligned, options)
    except ResourceError as overflow:
        if not options.chip.features & (Feature.TMA | Feature.CLUSTERS):
            raise
        remark = Remark(f"this kernel has no TMA and no split: with them, {overflow.message}", kernel.span)
    unsplit = rewrite(kernel.body, lambda stmt: replace(stmt, split=1) if isinstance(stmt, For) else stmt)
    plain = _lower_scheduled(
        run, replace(kernel, body=unsplit), scalars, unaligned, replace(options, chip=options.chip.without(Feature.TMA))
    )
    return replace(plain, remarks=(remark, *plain.remarks))


def _lower_by_roles(
    run: PassRunner,
    kernel: Kernel,
    roles: Sequence[Role],
    scalars: Sequence[Var],
    unaligned: frozenset[Buffer],
    options: CudaOptions,
) -> LoweredKernel:
    """A kernel that gives its threads roles, or orders them with its own barriers."""
    remarks: list[Remark] = []
    shared = [buffer for buffer in kernel.buffers if buffer.scope == "shared"]
    prepared = []
    for role in roles:
        own = run(use_coarse_math, role.kernel, exact=shared)
        own = run(normalise.settle_thread_level_code, own)
        chip = options.chip.without(Feature.WGMMA) if role.first % WARPGROUP else options.chip
        own, anchors = run(select_gemms, own, replace(options, chip=chip), remarks)
        own = run(normalise.expand_tile_operations, own, keep=())
        own = run(round_shared_operands, own)
        prepared.append(_with_layouts(run, own, anchors, options, remarks))

    whole = replace(kernel, body=tuple(stmt for own, _ in prepared for stmt in own.body))
    schedule = planner.plan_roles(whole)
    check_schedule(whole, schedule, options)
    blocks = schedule.walk.blocks(whole)
    place = Placement(counter("block", blocks), Var("block_count", low=1), counter("rank", 1))
    finished = []
    for role, (own, layouts) in zip(roles, prepared, strict=True):
        own = _with_barriers(run, own, whole, schedule, place, options)
        finished.append((replace(role, kernel=_with_masks(run, own, scalars, place)), layouts))
    notes = (
        f"roles of {', '.join(str(role.kernel.threads) for role in roles)} threads, as written",
        *schedule.walk.describe(),
    )
    code = lower_roles(finished, schedule, place, options.chip, unaligned)
    layouts = {buffer: layout for _, own_layouts in prepared for buffer, layout in own_layouts.items()}
    return LoweredKernel(code, schedule, blocks, notes, tuple(dict.fromkeys(remarks)), (), layouts)


def _lower_kernels(run: PassRunner, program: Program, options: CudaOptions) -> tuple[Program, list[LoweredKernel]]:
    program = run(assume_regular, program, options.irregular)
    scalars = [argument for argument in program.arguments if isinstance(argument, Var)]
    unaligned = frozenset(tensor for tensor in program.tensors if program.arguments.index(tensor) in options.irregular)
    kernels = []
    for kernel in program.kernels:
        verify(kernel, scalars)
        kernel = run(normalise.simplify_all, kernel)
        if options.chip.has(Feature.WGMMA):  # Elsewhere all operands pass through registers, and are rounded there.
            kernel = run(mark_tf32_buffers, kernel)
        roles = split_roles(kernel, partial(can_issue, kernel=kernel, options=options, unaligned=unaligned))
        attempt = partial(_lower_by_roles, run, kernel, roles) if roles else partial(_lower_to_fit, run, kernel)
        try:
            kernels.append(attempt(scalars, unaligned, options))
        except ResourceError:
            kernels.append(attempt(scalars, unaligned, replace(options, use_windows=True)))
    return program, kernels


def lower_kernels(program: Program, options: CudaOptions) -> tuple[Program, list[LoweredKernel]]:
    """The program, with what is known of its strides, and each of its kernels as thread IR."""
    return _lower_kernels(PassRunner(program.name, program, options, text), program, options)


def lower_for_cuda(program: Program, options: CudaOptions) -> CudaModule:
    run = PassRunner(program.name, program, options, text)
    module = write_module(*_lower_kernels(run, program, options), options.chip)
    run.dump("source.cu", module.source)
    return module
