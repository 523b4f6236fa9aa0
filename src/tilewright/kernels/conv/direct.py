"""Direct convolution, by FMAs: for depthwise ones and narrow groups, which have too few terms for the tensor cores.

Each thread keeps a patch of results in registers, for a few channels. It loads each row of pixels under that patch
once, through the L1 cache, and slides the window along it. The weights wait in shared memory, as float32.
Neighbouring threads take neighbouring channels of a channels-last image, and neighbouring patches of a planar one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import tilewright.language as T
from tilewright.ir.size import ceil_div, constant, product
from tilewright.kernels.conv.direct_heuristics import DirectProblem, DirectSchedule, direct_schedules
from tilewright.kernels.conv.window import Slide, Window
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Declared
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, extent_of, index_type, start_of
from tilewright.kernels.core.schedules import Schedules
from tilewright.kernels.core.template import Arguments, Operand, Result, Template, Type

IMAGE, WEIGHT = 0, 1  # Parameters.
SKEW = 4  # Spare words after each row of the staged weights, which spread a column over the banks.


@dataclass(frozen=True)
class Strip:
    """The pixels that `length` neighbouring results read along one axis, each in a slot of a thread's registers.

    Results share slots, unless the taps are so far apart that most slots between them would be idle.
    """

    slide: Slide
    length: int

    @property
    def readers(self) -> dict[int, list[tuple[int, int]]]:
        """For each pixel, in order, the results that read it and their taps."""
        found: dict[int, list[tuple[int, int]]] = {}
        for position in range(self.length):
            for tap in self.slide.taps_of(position):
                found.setdefault(self.slide.source(position, tap), []).append((position, tap))
        return dict(sorted(found.items()))

    @property
    def _shared(self) -> range | None:
        span = range(min(self.readers), max(self.readers) + 1)
        return span if len(span) <= self.length * self.slide.size else None

    @property
    def slots(self) -> int:
        return len(self._shared) if self._shared else self.length * self.slide.size

    def slot(self, position: Traced, tap: Traced) -> Traced:
        if self._shared:
            return T.clamp(self.slide.source(position, tap) - self._shared.start, 0, self.slots - 1)
        return position * self.slide.size + tap

    def pixel(self, slot: Traced) -> Traced:
        return slot + self._shared.start if self._shared else self.slide.source(*divmod(slot, self.slide.size))

    @property
    def span(self) -> int:
        """The larger of its results and its `step`."""
        return max(self.length, self.step)

    @property
    def step(self) -> int:
        """How many pixels on the next strip starts."""
        slide = self.slide
        return self.length // slide.stride if slide.transposed else self.length * slide.stride


@dataclass(frozen=True)
class Place:
    """Where a thread's patch is. It has one position along each `outer` axis, and strips along the last two."""

    image: Traced
    outer: Sequence[Traced]
    row: Traced
    column: Traced
    lane: Traced


@dataclass(frozen=True)
class DirectTiles:
    """A block takes `lanes` vectors of channels, for so many patches. `counts` has the patches along each axis."""

    problem: DirectProblem
    schedule: DirectSchedule
    epilogue: Declared
    counts: tuple[SizeParam, ...]
    patch_blocks: SizeParam
    index: str
    is_constant: bool

    @property
    def strips(self) -> tuple[Strip, Strip]:
        *_, down, across = self.problem.window.axes
        return Strip(down, self.schedule.height), Strip(across, self.schedule.width)

    @property
    def wide(self) -> str:
        return "float64" if self.problem.element_bytes == 8 else "float32"

    @property
    def tile_c(self) -> int:
        """The channels of a block."""
        return self.schedule.lanes * self.schedule.vector

    def place(self, params: Params, block: Traced, thread: Traced) -> Place:
        schedule, counts = self.schedule, [extent_of(params, each) for each in self.counts]
        if self.problem.is_planar:
            lane, patch = divmod(thread, schedule.patches)
        else:
            patch, lane = divmod(thread, schedule.lanes)
            counts[-2:] = counts[:-3:-1]  # Patches that lie one above the other have the most pixels in common.
        rest, digits = start_of(block, self.patch_blocks, schedule.patches, self.index) + patch, list[Traced]()
        for count in reversed(counts):
            rest, digit = divmod(rest, count)
            digits.insert(0, digit)
        row, column = digits[-2:] if self.problem.is_planar else digits[:-3:-1]
        pairs = zip((row, column), self.counts[-2:], self.strips, strict=True)
        row, column = (start_of(k, count, x.span, self.index) // x.span for k, count, x in pairs)
        return Place(rest, digits[:-2], row, column, lane)

    @T.macro
    def stage_weights(self, params: Params, first: Traced) -> Traced:
        """Gives them as (taps x inputs, channels)."""
        _, taps, inputs = params[WEIGHT].shape
        weights = T.alloc_shared((taps * inputs, self.tile_c + SKEW), self.wide)
        for k in T.Parallel(self.tile_c * taps * inputs):
            channel, term = divmod(k, taps * inputs)
            weights[term, channel] = params[WEIGHT][first + channel, term // inputs, term % inputs]
        return weights

    @T.macro
    def load_row(self, params: Params, where: Params, part: Traced, taps: Params, row: Traced) -> Traced:
        """The pixels of one row under each thread's patch, for that `part` of its input channels."""
        (block, first), problem, schedule, (down, across) = where, self.problem, self.schedule, self.strips
        held = T.alloc_fragment((across.slots, schedule.threads, schedule.inputs), params[IMAGE].dtype)
        for thread, k in T.Parallel(schedule.threads, schedule.inputs):
            at = self.place(params, block, thread)
            for slot in T.unroll(across.slots):
                outer = list(zip(problem.window.axes, at.outer, taps, strict=False))
                pixel = [slide.source(position, tap) for slide, position, tap in outer]
                pixel = [*pixel, at.row * down.step + row, at.column * across.step + across.pixel(slot)]
                tests = [*(slide.meet(position, tap) for slide, position, tap in outer), *(x >= 0 for x in pixel)]
                channel = first + at.lane * schedule.vector
                channel = channel // problem.outputs * problem.inputs + part * schedule.inputs + k
                index = (at.image, channel, *pixel) if problem.is_planar else (at.image, *pixel, channel)
                held[slot, thread, k] = T.if_then_else(reduce(and_, tests), params[IMAGE][index], 0)
        return held

    @T.macro
    def slide_along(self, totals: Traced, held: Traced, weights: Traced, y: int, part: Traced, taps: Params) -> None:
        """Adds a row of pixels to row `y` of the patch, with the row of the window that `taps` lead to."""
        problem, schedule, across = self.problem, self.schedule, self.strips[1]
        first_tap = sum(tap * math.prod(problem.window.size[axis + 1 :]) for axis, tap in enumerate(taps))
        weight = T.alloc_fragment((schedule.threads, schedule.vector), self.wide)
        for k in T.unroll(1 if problem.is_depthwise else schedule.inputs):
            for tap in T.unroll(across.slide.size):
                term = (first_tap + tap) * problem.inputs + part * schedule.inputs + k
                for thread, c in T.Parallel(*weight.shape):
                    lane = thread // schedule.patches if problem.is_planar else thread % schedule.lanes
                    weight[thread, c] = weights[term, lane * schedule.vector + c]
                for x in T.unroll(across.length):
                    if across.slide.meet(x, tap):
                        for thread, c in T.Parallel(*weight.shape):
                            pixel = held[across.slot(x, tap), thread, c if problem.is_depthwise else k]
                            totals[y, x, thread, c] += T.cast(pixel, self.wide) * weight[thread, c]

    @T.macro
    def accumulate(self, params: Params, where: Params, weights: Traced, totals: Traced) -> None:
        """Only a loop over the taps of a row is always unrolled, which keeps large windows in the instruction cache."""
        problem, down = self.problem, self.strips[0]
        parts = 1 if problem.is_depthwise else problem.inputs // self.schedule.inputs
        loops = parts, *problem.window.size[:-2], down.slide.size if self.schedule.rolled else 1
        for step in T.serial(math.prod(loops)):
            part, *taps, tap = T.index_to_coordinates(step, loops)
            rows = {None: [(0, tap)]} if self.schedule.rolled else down.readers
            for row, readers in rows.items():
                held = self.load_row(params, where, part, taps, down.slide.source(0, tap) if row is None else row)
                for y, own in readers:
                    self.slide_along(totals, held, weights, y, part, [*taps, own])

    def position(self, at: Place, first: Traced, y: Traced, x: Traced, c: Traced) -> Params:
        schedule = self.schedule
        pixel = at.row * schedule.height + y, at.column * schedule.width + x
        return at.image, *at.outer, *pixel, first + at.lane * schedule.vector + c

    @T.macro
    def storing(self, params: Params, corner: Params) -> Callable[[Params, Traced], None]:
        """The epilogue of one channel of a patch. What is the same all over that is loaded once, so that a batch norm's
        scale is also worked out once."""
        operands, same = self.epilogue.operands, {}
        for number, operand in enumerate(operands):
            if not (operand.axes_in(len(corner) - 3) or operand.axes_in(len(corner) - 2)):
                element = operand.load(params, corner)
                same[number] = element

        def store(position: Params, total: Traced) -> None:
            given = [same[k] if k in same else each.load(params, position) for k, each in enumerate(operands)]
            self.epilogue.store(params, position, [total], given)

        return store

    @T.macro
    def store(self, params: Params, where: Params, totals: Traced) -> None:
        (block, first), (height, width, threads, vector) = where, totals.shape
        if not self.schedule.staged:
            for thread, c in T.Parallel(threads, vector):
                at = self.place(params, block, thread)
                store = self.storing(params, self.position(at, first, 0, 0, c))
                for y in T.unroll(height):
                    for x in T.unroll(width):
                        store(self.position(at, first, y, x, c), totals[y, x, thread, c])
            return
        # Shared memory hands neighbouring results to neighbouring threads, so that their stores are coalesced.
        staged = T.alloc_shared((vector * height * threads * width,), self.wide)
        run = math.gcd(width, 4)
        for thread, k in T.Parallel(threads, run):
            for step in T.unroll(vector * height * width // run):
                row, x = step // (width // run), step % (width // run) * run + k
                staged[(row * threads + thread) * width + x] = totals[row % height, x, thread, row // height]
        for thread in T.Parallel(threads):
            for turn in T.unroll(width):
                owner, x = divmod(turn * threads + thread, width)
                at = self.place(params, block, owner)
                for c in T.unroll(vector):
                    store = self.storing(params, self.position(at, first, 0, 0, c))
                    for y in T.unroll(height):
                        store(
                            self.position(at, first, y, x, c),
                            staged[((c * height + y) * width + turn) * threads + thread],
                        )


def direct_conv_kernel(types: Params, tiles: DirectTiles) -> Traced:
    schedule, channel_tiles = tiles.schedule, ceil_div(tiles.problem.channels, tiles.tile_c)

    @T.prim_func
    def direct_conv(*params: list(types)) -> None:  # type: ignore[valid-type]
        grid = extent_of(params, tiles.patch_blocks), channel_tiles
        with T.Kernel(*(grid if tiles.problem.is_planar else grid[::-1]), threads=schedule.threads) as blocks:
            block, channel_tile = blocks if tiles.problem.is_planar else blocks[::-1]
            T.annotate_constant_buffers(*[params[WEIGHT]] * tiles.is_constant)
            weights = tiles.stage_weights(params, channel_tile * tiles.tile_c)
            totals = T.alloc_fragment((schedule.height, schedule.width, schedule.threads, schedule.vector), tiles.wide)
            where = block, channel_tile * tiles.tile_c
            for k in T.unroll(schedule.height * schedule.width):
                for thread, c in T.Parallel(schedule.threads, schedule.vector):
                    totals[k // schedule.width, k % schedule.width, thread, c] = 0
            tiles.accumulate(params, where, weights, totals)
            tiles.store(params, where, totals)

    return direct_conv


@dataclass(frozen=True)
class DirectConv(Template[DirectSchedule]):
    """An image (N, ..., C) of two or three axes, and weights (outputs, taps, inputs of a group).

    Any strides will do, but it is fast if the image is as `is_planar` says: each channel's pixels lie together, or else
    each pixel's channels. The result then lies that way too.
    """

    window: Window
    is_planar: bool

    def operands(self, types: Sequence[Type]) -> Sequence[Operand]:
        return [Operand(), Operand()]

    def results(self, types: Sequence[Type]) -> Sequence[Result]:
        (image, dtype), weight = types
        shape = image[0], *self.window.positions(image[1:-1]), weight.shape[0]
        return [Result(shape, dtype, self._order, epilogue=0)]

    @property
    def _order(self) -> tuple[int, ...]:
        last = len(self.window.axes) + 1
        return (0, last, *range(1, last)) if self.is_planar else tuple(range(last + 1))

    def _problem(self, arguments: Arguments) -> DirectProblem:
        image, weight = arguments.operands
        channels, inputs = constant(weight.shape[0]), constant(weight.shape[2])
        groups = constant(image.shape[-1]) // inputs
        return DirectProblem(self.window, self.is_planar, channels, inputs, channels // groups, image.itemsize)

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[DirectSchedule]]:
        images, *extents, _ = arguments.operands[0].shape
        return direct_schedules(self._problem(arguments), (images, *self.window.positions(extents)), machine)

    def emit(self, queue: Queue, arguments: Arguments, schedule: DirectSchedule) -> None:
        (image, weight), [epilogue], signature = arguments.operands, arguments.epilogues, Signature()
        signature.tensor(image.permute(self._order), any_batch=True)
        signature.tensor(weight)
        extents, problem = self.window.positions(image.shape[1:-1]), self._problem(arguments)
        sizes = image.shape[0], *extents, problem.channels
        declared = epilogue.declare(signature, sizes, keep=range(len(sizes)))
        counts = *extents[:-2], ceil_div(extents[-2], schedule.height), ceil_div(extents[-1], schedule.width)
        blocks = signature.size(ceil_div(image.shape[0] * product(counts), schedule.patches))
        tiles = DirectTiles(
            problem,
            schedule,
            declared,
            tuple(map(signature.factor, counts)),
            blocks,
            index_type(image.numel(), product(sizes)),
            weight.is_weight,
        )
        queue.launch(direct_conv_kernel, signature, tiles)
