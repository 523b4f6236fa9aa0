"""Scalar expressions: the values that parallel loops compute, and the conditions of whole blocks."""

from dataclasses import dataclass

from tilewright.ir.dtypes import DType, promote

from .draft import EXACT, SMALL, fits, listed


@dataclass(frozen=True)
class Term:
    text: str
    bound: int
    dtype: str


def wrapped(term):
    """A small value that still depends on all of `term`."""
    whole = term.text if term.dtype == "int32" else f"T.int32({term.text})"
    return Term(f"({whole} % 7 - 3)", SMALL, "int32")


def limited(term, dtype, bound=None):
    return term if fits(term.bound, dtype) and term.bound <= (bound or term.bound) else wrapped(term)


def combined(template, bound_of, a, b):
    """Two terms in one operation, in a type that holds the result exactly."""
    if bound_of(a.bound, b.bound) > EXACT["float32"]:
        a, b = wrapped(a), wrapped(b)
    bound, dtype = bound_of(a.bound, b.bound), promote(DType(a.dtype), DType(b.dtype))
    if max(bound, a.bound, b.bound) > EXACT[dtype]:
        a = Term(f"T.float32({a.text})", a.bound, "float32")
        dtype = promote(DType(a.dtype), DType(b.dtype))
    return Term(template.format(a.text, b.text), bound, str(dtype))


def element(draft, tile, indices):
    return Term(f"{draft.read(tile)}[{listed(indices)}]", tile.bound, tile.dtype)


def any_index(draft, size, axes):
    """An index below `size`, made of the loop's variables: `axes` gives the extent of each."""
    name, extent = draft.pick(*axes.items())
    options = [str(draft.rng.randrange(size)), f"{draft.counter().name} % {size}", f"({name} + 3) % {size}"]
    if extent <= size:
        options += [name, name, name, f"{name} + {size - extent}", f"{extent - 1} - {name}"]
    if extent <= 2 * size:
        options += [f"{name} // 2"] * 2
    if 2 * extent <= size:
        options += [f"{name} * 2 + 1", f"{name} + {draft.counter().name} % 2 * {extent}"]
    return draft.pick(*options)


def aligned_indices(shape, axes):
    """Indices that match each dimension with a variable of the same extent, in order, or None."""
    names, remaining = [], list(axes.items())
    for size in shape:
        match = next((k for k, (_, extent) in enumerate(remaining) if extent == size), None)
        if size != 1 and match is None:
            return None
        names.append("0" if match is None else remaining[match][0])
        remaining = remaining if match is None else remaining[match + 1 :]
    return names


def leaf(draft, axes, avoid):
    kind = draft.pick(*["aligned"] * 6, "swapped", "any", "any", "gather", "global", "position", "constant")
    order = dict(reversed(axes.items())) if kind == "swapped" else axes
    if kind in ("aligned", "swapped"):
        tile = draft.some_tile(lambda tile: tile is not avoid and aligned_indices(tile.shape, order))
        if tile:
            return element(draft, tile, aligned_indices(tile.shape, order))
    tile = draft.some_tile(lambda tile: tile is not avoid)
    if tile and kind in ("any", "gather"):
        indices = [any_index(draft, size, axes) for size in tile.shape]
        if kind == "gather":
            name, extent = draft.pick(*axes.items())
            table = draft.tensor("Picks", (extent,), "int32", 0, tile.shape[0] - 1)
            indices[0] = f"{table}[{name}]"
        return element(draft, tile, indices)
    if kind == "constant":
        return Term(f"T.int32({draft.pick(-2, 1, 3)})", SMALL, "int32")
    if kind == "position":
        return Term(f"(({' + 2 * '.join(axes)} + {draft.counter().name}) % 5 - 2)", SMALL, "int32")
    names, dtype = [name for name in axes if draft.chance(0.7)] or list(axes), draft.dtype()
    shape = [draft.ragged(axes[name], dtype, name == names[-1]) for name in names]
    shift = draft.pick("", "", "", " + 1", f" + {draft.counter().name}")
    return Term(f"{draft.tensor('In', shape, dtype)}[{listed(names)}{shift}]", SMALL, dtype)


def element_condition(draft, axes, avoid):
    """A condition on an element of a parallel loop."""
    names = list(axes)
    if draft.chance(0.4):
        return f"{leaf(draft, axes, avoid).text} > 0"
    causal = f"{names[-1]} <= {names[0]} + {draft.counter().name}"
    return draft.pick(causal, f"{names[-1]} % 3 != 1", f"{names[0]} < {axes[names[0]] // 2 + 1}")


def expression(draft, shape, avoid=None, depth=2):
    """A value for each element of a parallel loop over `shape`, that does not read the tile `avoid`."""
    axes = dict(zip("ijl", shape, strict=False))
    if depth == 0 or draft.chance(0.25):
        return leaf(draft, axes, avoid)
    a, b = (expression(draft, shape, avoid, depth - 1) for _ in range(2))
    match draft.pick("+", "+", "-", "*", "*", "max", "min", "choice", "abs"):
        case "+" | "-" as op:
            return combined(f"({{}} {op} {{}})", int.__add__, a, b)
        case "*":
            return combined("({} * {})", int.__mul__, a, b)
        case "abs":
            return combined("(T.abs({}) - {})", int.__add__, a, b)
        case "choice":
            condition = element_condition(draft, axes, avoid)
            return combined(
                draft.pick(f"T.if_then_else({condition}, {{}}, {{}})", f"({{}} if {condition} else {{}})"), max, a, b
            )
        case op:
            return combined(f"T.{op}({{}}, {{}})", max, a, b)


def block_condition(draft):
    """A condition on which all the threads of a block agree."""
    counter = draft.counter()
    tile = draft.some_tile(lambda tile: len(tile.shape) == 1)
    match draft.pick("counter", "counter", "loaded", "scalar", "tile"):
        case "loaded":
            return f"{draft.tensor('Flags', (counter.count,), 'int32', 0, 2)}[{counter.name}] > 0"
        case "scalar":
            return f"{counter.name} < {draft.scalar(draft.rng.randint(0, counter.count))}"
        case "tile" if tile:
            return f"{draft.read(tile)}[{counter.name} % {tile.shape[0]}] >= 0"
    return draft.pick(f"{counter.name} % 2 == 0", f"{counter.name} != 1", f"{counter.name} < {counter.count - 1}")
