"""Draws a program from a seed, one step at a time."""

import copy
import math
import random

from .draft import EXACT, SMALL, Counter, DoesNotFit, Draft, listed, require, tupled
from .expressions import any_index, block_condition, element, element_condition, expression, limited
from .gemms import attention, convolution, gemm_loop, pipelined, single_gemm
from .transfers import convert, fetch, load, nested, store, store_unobserved, through_global


def _source_tile(draft, suits=lambda tile: True):
    tile = draft.some_tile(suits) or load(draft, draft.shape(), draft.dtype(), draft.scope())
    require(suits(tile))
    return tile


def _names(tile):
    return listed("ijl"[: len(tile.shape)])


def fresh_load(draft):
    load(draft, draft.shape(), draft.dtype(), draft.scope())


def reload(draft):
    tile = _source_tile(draft, lambda tile: tile.is_observed)
    fetch(draft, tile)
    tile.is_observed = False


def conversion(draft):
    source = _source_tile(draft)
    convert(draft, source, draft.dtype(source.bound), draft.scope())


def early_store(draft):
    store(draft, _source_tile(draft))


def round_trip(draft):
    through_global(draft, _source_tile(draft))


def elementwise(draft):
    shape = _source_tile(draft).shape if draft.chance(0.8) else draft.shape()
    value = expression(draft, shape)
    tile = draft.allocate("tile", shape, draft.dtype(value.bound), draft.scope(), value.bound)
    with draft.parallel(shape):
        if draft.chance(0.2):
            name = draft.name("value")
            draft.line(f"{name} = {value.text}")
            draft.line(f"{tile.name}[{_names(tile)}] = {name}")
        else:
            draft.line(f"{tile.name}[{_names(tile)}] = {value.text}")
    draft.publish(tile)


def update(draft):
    """Changes a tile in place, perhaps only some of its elements."""
    tile = _source_tile(draft)
    value, place = expression(draft, tile.shape, avoid=tile, depth=1), f"{tile.name}[{_names(tile)}]"
    if draft.chance(0.6) and tile.dtype in ("float32", "float64", "int32", "int64"):
        value = limited(value, "float16", 1000)
        value = f"T.cast({value.text}, '{tile.dtype}')", value.bound
        draft.grow(tile, value[1])
        statement = f"{place} {draft.pick('+=', '-=')} {value[0]}"
    else:
        statement = f"{place} = (T.int32({element(draft, tile, [_names(tile)]).text}) + T.int32({value.text})) % 7 - 3"
    guard = element_condition(draft, dict(zip("ijl", tile.shape, strict=False)), tile) if draft.chance(0.3) else None
    with draft.parallel(tile.shape):
        if guard:
            with draft.under(f"if {guard}"):
                draft.line(statement)
        else:
            draft.line(statement)
    tile.is_observed = False


def transposition(draft):
    source = _source_tile(draft, lambda tile: len(tile.shape) == 2)
    tile = draft.allocate("tile", source.shape[::-1], source.dtype, draft.scope(), source.bound)
    if draft.chance(0.4):
        draft.line(f"T.transpose({draft.read(source)}, {tile.name})")
    else:
        with draft.parallel(source.shape):
            draft.line(f"{tile.name}[j, i] = {draft.read(source)}[i, j]")
    draft.publish(tile)


def regrouping(draft):
    """Splits a tile's columns into groups, as a reshape would."""
    source = _source_tile(draft, lambda tile: len(tile.shape) == 2 and tile.shape[1] % 2 == 0)
    rows, columns = source.shape
    width = draft.pick(*[width for width in (2, 4, 8, 16, columns // 2) if columns % width == 0])
    tile = draft.allocate("tile", (rows, columns // width, width), source.dtype, "fragment", source.bound)
    with draft.parallel(tile.shape):
        draft.line(f"{tile.name}[i, j, l] = {draft.read(source)}[i, j * {width} + l]")
    draft.publish(tile)


def reduction(draft):
    source = _source_tile(draft)
    axis, kind = (
        draft.rng.randrange(len(source.shape)),
        draft.pick("sum", "sum", "max", "max", "min", "absmax", "abssum"),
    )
    kept = [1] * (len(source.shape) == 1 or draft.chance(0.15))
    shape = (*source.shape[:axis], *kept, *source.shape[axis + 1 :])
    bound = source.bound * (source.shape[axis] if kind.endswith("sum") else 1)
    require(bound <= EXACT["float32"])
    out = draft.some_tile(lambda tile: tile.shape == shape and tile is not source)
    if out and kind != "abssum" and draft.chance(0.6):
        draft.grow(out, bound)
        draft.line(f"T.reduce_{kind}({draft.read(source)}, {out.name}, dim={axis}, clear=False)")
        return
    dtype = draft.pick(*[dtype for dtype in ("float32", source.dtype, *draft.dtypes) if bound <= EXACT[dtype]])
    if source.dtype.startswith("int") and draft.chance(0.2) and source.bound < 2**20:
        kind, dtype, bound = draft.pick("bitand", "bitor", "bitxor"), "int32", 2 * source.bound + 1
    out = draft.allocate("folded", shape, dtype, draft.scope(), bound)
    draft.line(f"T.reduce_{kind}({draft.read(source)}, {out.name}, dim={axis})")
    draft.publish(out)


def normalisation(draft):
    """Reduces along an axis, and spreads the result back along it."""
    source = _source_tile(draft, lambda tile: len(tile.shape) == 2 and tile.bound <= 2**19)
    axis = draft.pick(1, 1, 0)
    vector = draft.allocate("folded", (source.shape[1 - axis],), "float32", "fragment", source.bound)
    tile = draft.allocate("tile", source.shape, "float32", "fragment", 2 * source.bound)
    draft.line(f"T.reduce_{draft.pick('max', 'min', 'absmax')}({draft.read(source)}, {vector.name}, dim={axis})")
    with draft.parallel(source.shape):
        draft.line(f"{tile.name}[i, j] = {source.name}[i, j] - {vector.name}[{'ji'[axis]}]")
    draft.publish(tile)


def _slices(draft, shape, sizes):
    """A box of `sizes` inside `shape`, whose place may be known only at run time."""
    starts = [
        draft.pick(0, whole - size, (whole - size) // 2, f"{draft.counter().name} % 2 * {whole - size}")
        for whole, size in zip(shape, sizes, strict=True)
    ]
    return listed(f"{start} : {start} + {size}" for start, size in zip(starts, sizes, strict=True))


def _part(draft, shape):
    return [draft.pick(size, size, -(-size // 2), draft.rng.randint(1, size)) for size in shape]


def extraction(draft):
    """Copies a box or a row of one tile into a new one."""
    source = _source_tile(draft)
    sizes = _part(draft, source.shape)
    box = _slices(draft, source.shape, sizes)
    if len(sizes) > 1 and draft.chance(0.4):
        sizes = source.shape[1:]
        box = listed([f"{draft.counter().name} % {source.shape[0]}", *":" * len(sizes)])
    tile = draft.allocate("part", sizes, draft.dtype(source.bound), draft.scope(), source.bound)
    draft.line(f"T.copy({draft.read(source)}[{box}], {tile.name})")
    draft.publish(tile)


def overwrite(draft):
    """Fills a box of a tile, or copies into it."""
    tile = _source_tile(draft)
    sizes = _part(draft, tile.shape)
    box = f"{tile.name}[{_slices(draft, tile.shape, sizes)}]"
    if draft.chance(0.2):
        rows = draft.scalar(draft.rng.randint(0, tile.shape[0]))
        draft.line(f"T.fill({tile.name}[{listed([f':{rows}', *':' * (len(sizes) - 1)])}], 1)")
    elif draft.chance(0.4):
        draft.line(f"T.fill({box}, {draft.pick(-1, 2, f'{draft.counter().name} % 3')})")
    else:
        draft.line(f"T.copy({draft.read(load(draft, sizes, draft.dtype(), draft.scope()))}, {box})")
    tile.is_observed = False


def serial_sum(draft):
    """Sums a few rows or columns with a sequential index beside a parallel one."""
    source = _source_tile(draft, lambda tile: len(tile.shape) == 2 and tile.bound <= 2**17)
    axis = draft.pick(0, 0, 1)
    count, size = min(source.shape[axis], 8), source.shape[1 - axis]
    tile = draft.allocate("summed", (size,), "float32", draft.scope(), count * source.bound)
    item, steps = (
        f"{draft.read(source)}[{('s, i', 'i, s')[axis]}]",
        f"for s in T.{draft.pick('serial', 'unroll')}({count})",
    )
    if draft.chance(0.5):
        draft.line(f"T.clear({tile.name})")
        with draft.under(steps), draft.parallel((size,)):
            draft.line(f"{tile.name}[i] += {item}")
    else:
        with draft.parallel((size,)):
            variable = draft.name("running")
            draft.line(f'{variable} = T.alloc_var("float32", 0)')
            with draft.under(steps):
                draft.line(f"{variable} += {item}")
            draft.line(f"{tile.name}[i] = {variable}")
    draft.publish(tile)


def scalar_broadcast(draft):
    """Reads one element outside any parallel loop, and uses it in one."""
    source = _source_tile(draft, lambda tile: tile.bound <= 2**19 and math.prod(tile.shape) <= 2048)
    indices = [draft.pick(0, size - 1, f"{draft.counter().name} % {size}") for size in source.shape]
    name, value = draft.name("scalar"), element(draft, source, indices).text
    draft.line(draft.pick(f"{name} = T.float32({value})", f'{name} = T.alloc_var("float32", {value})'))
    tile = draft.allocate("tile", source.shape, "float32", draft.scope(), 2 * source.bound)
    with draft.parallel(tile.shape):
        draft.line(f"{tile.name}[{_names(tile)}] = {source.name}[{_names(tile)}] + {name}")
    draft.publish(tile)


def histogram(draft):
    """Adds a tile into a few bins of shared memory."""
    source = _source_tile(draft, lambda tile: tile.bound * math.prod(tile.shape) <= EXACT["int32"])
    bound, size = source.bound * math.prod(source.shape), draft.pick(1, 5, 32)
    tile = draft.allocate("bins", (size,), draft.pick("int32", "float32", "int64"), "shared", bound)
    draft.line(f"T.clear({tile.name})")
    with draft.parallel(source.shape):
        index = any_index(draft, size, dict(zip("ijl", source.shape, strict=False)))
        draft.line(f"T.atomic_add({tile.name}[{index}], {draft.read(source)}[{_names(source)}])")
    draft.publish(tile)


def _inner_steps(draft):
    for _ in range(draft.pick(1, 2, 2, 3)):
        add_step(draft)


def loop(draft):
    require(len(draft.loops) < 2 and draft.indent < 5)
    counter = Counter(draft.name("k"), draft.pick(2, 3, 4))
    name, count = counter.name, counter.count
    kind = draft.pick("pipelined", "pipelined", "pipelined", "serial", "falling", "while")
    heading = f"for {name} in " + (f"range({count - 1}, -1, -1)" if kind == "falling" else f"T.serial({count})")
    if kind == "pipelined":
        heading, counter = pipelined(draft)
    elif kind == "while":
        draft.line(f'{name} = T.alloc_var("int32", {count})')
        heading = f"while {name} > 0"
    with nested(draft, heading, counter):
        if kind == "while":
            draft.line(f"{name} -= 1")
        if draft.chance(0.1):
            with draft.under(f"if {block_condition(draft)}"):
                draft.line(draft.pick("break", "continue", "continue"))
        _inner_steps(draft)


def streaming_sum(draft):
    """A pipelined loop that loads tiles and accumulates them, without a GEMM."""
    total = draft.allocate("acc", draft.shape(), "float32", "fragment")
    draft.line(f"T.clear({total.name})")
    heading, counter = pipelined(draft)
    with nested(draft, heading, counter):
        along = [counter, *[None] * (len(total.shape) - 1)]
        tile = load(draft, total.shape, draft.dtype(), "shared", along)
        draft.grow(total, SMALL)
        with draft.parallel(total.shape):
            draft.line(
                f"{total.name}[{_names(total)}] = {draft.read(tile)}[{_names(total)}] - {total.name}[{_names(total)}]"
            )
    draft.publish(total)


def branch(draft):
    require(draft.indent < 5)
    with nested(draft, f"if {block_condition(draft)}"):
        _inner_steps(draft)
    if draft.chance(0.3):
        with nested(draft, "else"):
            _inner_steps(draft)


OPENINGS = {gemm_loop: 8, attention: 3, convolution: 2, single_gemm: 4, streaming_sum: 2, fresh_load: 6}
STEPS = {
    single_gemm: 8, gemm_loop: 1, elementwise: 9, update: 7, reduction: 7, normalisation: 3, conversion: 4, loop: 6,
    branch: 3, extraction: 3, overwrite: 3, transposition: 2, regrouping: 1, serial_sum: 2, scalar_broadcast: 1,
    histogram: 1, fresh_load: 3, reload: 2, early_store: 2, round_trip: 1,
}  # fmt: skip


def attempt(draft, step):
    """Takes a step, or leaves the draft as it was if the step does not fit."""
    state = {name: copy.copy(value) for name, value in vars(draft).items() if name != "rng"}
    tiles = [(tile, dict(vars(tile))) for tile in draft.tiles]
    try:
        step(draft)
    except DoesNotFit:
        vars(draft).update(state)
        for tile, fields in tiles:
            vars(tile).update(fields)
        return False
    return True


def add_step(draft, steps=STEPS):
    for _ in range(20):
        if attempt(draft, draft.rng.choices(list(steps), list(steps.values()))[0]):
            return


def _new_draft(rng):
    style = rng.choice(["hopper", "hopper", "hopper", "regular", "awkward"])
    threads, sizes = {
        "hopper": ([128, 128, 128, 256, 256, 384, 512], [16, 32, 32, 48, 64, 64, 64, 64, 96, 128, 128, 160]),
        "regular": ([32, 64, 96, 128, 160, 256], [8, 16, 16, 24, 32, 32, 40, 48, 64, 80]),
        "awkward": (
            [32, 33, 50, 64, 96, 100, 128, 160, 224, 255, 512],
            [1, 2, 3, 5, 7, 12, 16, 17, 20, 33, 50, 64, 75],
        ),
    }[style]
    dtypes = ["float32", "float16", rng.choice(["bfloat16", "int32"]), rng.choice(list(EXACT))]
    blocks = [Counter(name, rng.choice([1, 2, 2, 3])) for name in ("bx", "by", "bz")[: rng.choice([1, 1, 2, 2, 2, 3])]]
    is_aligned = rng.random() < {"hopper": 0.9, "regular": 0.6, "awkward": 0.1}[style]
    return Draft(rng, rng.choice(threads), rng.choices(sizes, k=3), dtypes, is_aligned, blocks)


_SCRIPT = '''\
"""The generated program of seed {seed}. Run it as `python program.py TARGET` to compare a target with "cpu"."""

import sys

import torch

import tilewright as tw
import tilewright.language as T
{symbols}

@T.prim_func
def main(
{parameters}
):
    with T.Kernel({grid}, threads={threads}) as {blocks}:
{body}


def arguments(device):
    chance = torch.Generator().manual_seed({seed})

    def whole(shape, dtype, low, high):
        """Random whole numbers, with a margin on both sides that shows stray reads and writes."""
        count = torch.Size(shape).numel()
        store = torch.randint(low, high + 1, ({margin} + count + 256,), generator=chance)
        return store.to(getattr(torch, dtype)).to(device)[{margin} : {margin} + count].view(shape)

    return [
{arguments}
    ]


def run(kernel):
    """Every tensor after a launch, with its margins."""
    values = arguments(kernel.device_kind)
    kernel(*values)
    named = zip(kernel.params, values)
    return {{param.name: value._base.cpu().double() for param, value in named if torch.is_tensor(value)}}


if __name__ == "__main__":
    torch.testing.assert_close(*(run(tw.compile(main, target=each)) for each in (sys.argv[1], "cpu")), rtol=0, atol=0)
'''


def source(seed):
    """The text of a script that defines the seed's program, `main`, and can compare it across targets."""
    rng = random.Random(seed)
    while True:
        draft = _new_draft(rng)
        if draft.chance(0.15):
            draft.line(f"T.use_swizzle({draft.pick(1, 2, 8)}, order={draft.pick('row', 'column')!r})")
        add_step(draft, OPENINGS)
        for _ in range(draft.pick(0, 1, 1, 2, 2, 3, 4, 6)):
            add_step(draft)
        if draft.tiles and attempt(draft, lambda draft: store_unobserved(draft, draft.tiles)):
            break
    return _SCRIPT.format(
        seed=seed,
        symbols="".join(f'\n{name} = T.dynamic("{name}")' for name in draft.symbols) + "\n" * bool(draft.symbols),
        parameters="\n".join(f"    {name}: {annotation}," for name, annotation, _ in draft.parameters),
        grid=listed(block.count for block in draft.blocks),
        threads=draft.threads,
        blocks=tupled([block.name for block in draft.blocks]),
        body="\n".join(draft.lines),
        margin=257 if draft.chance(0.04) else 256,  # An odd one leaves the tensors unaligned.
        arguments="\n".join(f"        {data}," for _, _, data in draft.parameters),
    )
