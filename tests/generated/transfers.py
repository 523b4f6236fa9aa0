"""Moving tiles between tensors and the chip, and finding or making a tile of a given kind."""

import math
from contextlib import contextmanager

from .draft import EXACT, SMALL, fits, listed
from .expressions import element, limited


def _start(draft, size, counter, is_last):
    """Where a tile starts along an axis of its tensor, and how far all its positions reach."""
    if counter is None:
        return "0", size
    start, reach = f"{counter.name} * {size}", counter.count * size
    match draft.pick(*["plain"] * 9, "offset", "loaded", "variable"):
        case "offset":
            offset = draft.pick(16, -16) if is_last and draft.is_aligned else draft.pick(1, 3, 8, -1, -2)
            return f"{start} {'+' if offset > 0 else '-'} {abs(offset)}", reach
        case "loaded" | "variable" as kind:
            table = draft.tensor("Pages", (counter.count,), draft.pick("int32", "int64"), 0, counter.count)
            start = f"{table}[{counter.name}] * {size}"
            if kind == "variable":
                variable = draft.name("first")
                draft.line(f'{variable} = T.alloc_var("int32")')
                draft.line(f"{variable} = {start}")
                return variable, reach
    return start, reach


def _window(draft, name, starts, sizes):
    """A tensor's tile, as a point or as slices. A size of None is a plain index."""
    is_trailing = None not in sizes[next(k for k, size in enumerate(sizes) if size) :]
    if is_trailing and draft.chance(0.6):
        return f"{name}[{listed(starts)}]"
    slices = (
        start if size is None else f"{start} : {start} + {size}" for start, size in zip(starts, sizes, strict=True)
    )
    return f"{name}[{listed(slices)}]"


def fetch(draft, tile, counters=None):
    """Fills a tile from a new tensor. `counters` says what moves it along each axis."""
    dtype = tile.dtype if draft.chance(0.88) else draft.dtype()
    counters = counters or [draft.counter() if draft.chance(0.6) else None for _ in tile.shape]
    starts, sizes, extents = [], list(tile.shape), []
    for axis, (size, counter) in enumerate(zip(tile.shape, counters, strict=True)):
        start, reach = _start(draft, size, counter, axis == len(sizes) - 1)
        starts.append(start)
        extents.append(draft.ragged(reach, dtype, axis == len(sizes) - 1))
    if draft.chance(0.25):  # A batch or head dimension.
        axis, counter = draft.rng.randrange(len(sizes)), draft.counter()
        starts.insert(axis, counter.name)
        sizes.insert(axis, None)
        extents.insert(axis, counter.count)
    name = draft.tensor("In", extents, dtype)
    if draft.chance(0.9):
        draft.line(f"T.copy({_window(draft, name, starts, sizes)}, {tile.name})")
        return
    with draft.parallel(tile.shape):
        draft.line(f"{tile.name}[{listed('ijl'[: len(tile.shape)])}] = {name}[{_moved(starts, sizes)}]")


def _moved(starts, sizes):
    names = iter("ijl")
    return listed(
        start if size is None else f"{start} + {next(names)}" for start, size in zip(starts, sizes, strict=True)
    )


def load(draft, shape, dtype, scope, counters=None):
    tile = draft.allocate("tile", shape, dtype, scope)
    fetch(draft, tile, counters)
    return draft.publish(tile)


def convert(draft, source, dtype, scope, bound=None):
    """A copy of a tile in another type or scope, whose values are wrapped if they pass `bound`."""
    names = "ijl"[: len(source.shape)]
    value = limited(element(draft, source, names), dtype, bound)
    tile = draft.allocate("tile", source.shape, dtype, scope, value.bound)
    if value.text.startswith(source.name):
        draft.line(f"T.copy({source.name}, {tile.name})")
    else:
        with draft.parallel(tile.shape):
            draft.line(f"{tile.name}[{listed(names)}] = {value.text}")
    return draft.publish(tile)


def obtain(draft, shape, dtype, scope, bound):
    """A tile of this kind: one that exists, a conversion of one, or a new load."""
    source = draft.some_tile(lambda tile: tile.shape == tuple(shape))
    if source is None or draft.chance(0.25):
        return load(draft, shape, dtype, scope)
    if (source.dtype, source.scope) == (dtype, scope) and source.bound <= bound:
        return source
    return convert(draft, source, dtype, scope, bound)


def _add_atomically(draft, tile, rounds):
    dtype = draft.pick(
        *[each for each in ("float32", "int32", "float16", "float64") if tile.bound * rounds < EXACT[each] - SMALL]
    )
    name = draft.tensor("Sum", [draft.ragged(size, dtype, False) for size in tile.shape], dtype)
    op, names = draft.pick("add", "add", "add", "max", "min"), listed("ijl"[: len(tile.shape)])
    if draft.chance(0.5):
        draft.line(f"T.atomic_{op}({name}[{listed([0] * len(tile.shape))}], {tile.name})")
    else:
        with draft.parallel(tile.shape):
            draft.line(f"T.atomic_{op}({name}[{names}], {tile.name}[{names}])")


def store(draft, tile):
    """Writes a tile to a new tensor, in which each block and each iteration of a loop has a place of its own."""
    counters = [*draft.blocks, *draft.loops]
    rounds = math.prod(counter.count for counter in counters)
    draft.read(tile)
    if draft.chance(0.12) and tile.bound * rounds < EXACT["float32"] - SMALL:
        _add_atomically(draft, tile, rounds)
        return
    dtype = tile.dtype if draft.chance(0.5) and fits(tile.bound, tile.dtype) else draft.dtype(tile.bound)
    draft.rng.shuffle(counters)
    starts, sizes, extents = [], list(tile.shape), []
    for axis, size in enumerate(tile.shape):
        counter = counters.pop() if counters and draft.chance(0.7) else None
        starts.append(f"{counter.name} * {size}" if counter else "0")
        extents.append(draft.ragged(size * (counter.count if counter else 1), dtype, axis == len(sizes) - 1))
    for counter in counters:
        starts, sizes, extents = [counter.name, *starts], [None, *sizes], [counter.count, *extents]
    name = draft.tensor("Out", extents, dtype)
    if draft.chance(0.8):
        draft.line(f"T.copy({tile.name}, {_window(draft, name, starts, sizes)})")
        return
    with draft.parallel(tile.shape):
        draft.line(f"{name}[{_moved(starts, sizes)}] = {tile.name}[{listed('ijl'[: len(tile.shape)])}]")


def store_unobserved(draft, tiles):
    for tile in tiles:
        if not tile.is_observed:
            store(draft, tile)


@contextmanager
def nested(draft, heading, counter=None):
    """A run-time block. Its tiles end with it, so those that nothing has read are stored."""
    known = len(draft.tiles)
    with draft.under(heading):
        draft.loops += [counter] if counter else []
        yield
        store_unobserved(draft, draft.tiles[known:])
        del draft.tiles[known:]
        if counter:
            draft.loops.pop()


def through_global(draft, source):
    """A round trip through a tensor, which needs an explicit barrier."""
    counters = [*draft.blocks, *draft.loops]
    shape = [*(counter.count for counter in counters), *source.shape]
    name = draft.tensor("Scratch", shape, source.dtype, declared=shape)
    corner = f"{name}[{listed([*(counter.name for counter in counters), *[0] * len(source.shape)])}]"
    tile = draft.allocate("tile", source.shape, source.dtype, draft.scope(), source.bound)
    draft.line(f"T.copy({draft.read(source)}, {corner})")
    draft.line("T.sync_threads()")
    draft.line(f"T.copy({corner}, {tile.name})")
    draft.publish(tile)
