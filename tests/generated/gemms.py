"""Steps that multiply: single GEMMs, pipelined loops of them, convolutions, and attention."""

from contextlib import nullcontext

from .draft import EXACT, SMALL, Counter, require
from .expressions import block_condition
from .transfers import convert, load, nested, obtain


def _types(draft):
    """The operands' dtype, the accumulator's, and the largest sum that the tensor cores keep exact."""
    operand = draft.pick(
        *["float16"] * 7, *["bfloat16"] * 3, "float32", "int8", "float8_e4m3fn", "float8_e5m2", "float64"
    )
    if operand == "float16" and draft.chance(0.08):
        return operand, operand, EXACT[operand]
    total = {"int8": "int32", "float64": "float64"}.get(operand, "float32")
    return operand, total, 2048 if operand.startswith("float8") else EXACT[total]


def _rows(draft):
    """Often a height that the block's warpgroups divide among themselves."""
    groups, rest = divmod(draft.threads, 128)
    return 64 * draft.pick(1, groups, groups) if not rest and draft.is_aligned and draft.chance(0.8) else draft.size()


def _oriented(pair, transposed):
    return tuple(pair[::-1] if transposed else pair)


def _gemm(draft, a, b, total, transposes, *options):
    options = [f"transpose_{name}=True" for name, is_set in zip("AB", transposes, strict=True) if is_set] + list(
        options
    )
    if draft.chance(0.2):
        options.append(f"policy=T.GemmWarpPolicy.{draft.pick('FullRow', 'FullCol')}")
    if draft.chance(0.1):
        options.append("exact=True")
    draft.line(f"T.gemm({', '.join([a, b, total.name, *options])})")


def _accumulator(draft, shape, dtype, is_cleared=True):
    total = draft.allocate("acc", shape, dtype, "fragment")
    if is_cleared:
        draft.line(f"T.clear({total.name})" if draft.chance(0.85) else f"T.fill({total.name}, 2)")
    return total


def _operand(draft, shape, dtype, scope):
    """A whole tile, a stage of a 3-D one, or a range of a wider one's columns: its text and its bound."""
    bound, counter = min(EXACT[dtype], 64), draft.counter().name
    match draft.pick(*["whole"] * 8, "stage", "columns"):
        case "stage":
            tile = obtain(draft, (2, *shape), dtype, scope, bound)
            return f"{draft.read(tile)}[{draft.pick('1', f'{counter} % 2')}, :, :]", tile.bound
        case "columns":
            tile = obtain(draft, (shape[0], 2 * shape[1]), dtype, scope, bound)
            start = draft.pick(0, shape[1], shape[1] // 2, f"{counter} % 2 * {shape[1]}")
            return f"{draft.read(tile)}[:, {start} : {start} + {shape[1]}]", tile.bound
    tile = obtain(draft, shape, dtype, scope, bound)
    return draft.read(tile), tile.bound


def single_gemm(draft):
    """One GEMM. Its operands may be earlier results, and it may add to an earlier accumulator."""
    dtype, sum_type, limit = _types(draft)
    transposes = draft.chance(0.2), draft.chance(0.5)
    m, n, k = _rows(draft), draft.size(), draft.size()
    source = draft.some_tile(lambda tile: len(tile.shape) == 2)
    total = draft.some_tile(lambda tile: (len(tile.shape), tile.dtype, tile.scope) == (2, sum_type, "fragment"))
    total = total if draft.chance(0.3) else None
    if total:
        m, n = total.shape
    elif source and draft.chance(0.7):
        m, k = _oriented(source.shape, transposes[0])
    a, a_bound = _operand(draft, _oriented((m, k), transposes[0]), dtype, draft.pick("shared", "fragment"))
    b, b_bound = _operand(draft, _oriented((k, n), transposes[1]), dtype, draft.pick(*["shared"] * 7, "fragment"))
    options = []
    if total:
        require(total.name not in (a.partition("[")[0], b.partition("[")[0]))
    else:
        options = ["clear_accum=True"] * draft.chance(0.5)
        total = draft.publish(_accumulator(draft, (m, n), sum_type, is_cleared=not options))
    draft.grow(total, k * a_bound * b_bound, limit)
    _gemm(draft, a, b, total, transposes, *options)


def pipelined(draft, split=False):
    """The heading of a pipelined loop, and its counter. The number of iterations may be known only at run time."""
    count, stages = draft.pick(1, 2, 3, 3, 4, 5, 7), draft.pick(0, 1, 2, 2, 3, 3, 4)
    counter = Counter(draft.name("k"), count, stages)
    match draft.pick(*["static"] * 5, "scalar", "block", "loaded"):
        case "scalar":
            stop = draft.scalar(draft.pick(count, count, count - 1, 0))
        case "block":
            stop = f"T.min({draft.blocks[0].name} * 2 + 1, {count})"
        case "loaded":
            stop = f"{draft.tensor('Counts', (draft.blocks[0].count,), 'int32', 0, count)}[{draft.blocks[0].name}]"
        case _:
            stop = count
    bounds = f"1, {stop}" if draft.chance(0.05) else stop
    hint = f", split={draft.pick(2, 2, 3, 4, 8)}" if split else ""
    return f"for {counter.name} in T.Pipelined({bounds}, num_stages={stages}{hint})", counter


def _maybe_conditional(draft):
    return nested(draft, f"if {block_condition(draft)}") if draft.chance(0.12) else nullcontext()


def gemm_loop(draft):
    """A GEMM's mainloop. Two GEMMs may share their A operand."""
    dtype, sum_type, limit = _types(draft)
    transposes = draft.chance(0.2), draft.chance(0.5)
    m, n, k = _rows(draft), draft.size(), draft.size()
    totals = [_accumulator(draft, (m, n), sum_type) for _ in range(draft.pick(1, 1, 1, 2))]
    heading, step = pipelined(draft, split=not draft.loops and draft.chance(0.3))
    options = [f"clear_accum={step.name} == {draft.pick(0, 0, 1)}"] * draft.chance(0.12)
    with nested(draft, heading, step), _maybe_conditional(draft):
        along = _oriented((draft.blocks[-1], step), transposes[0]), _oriented((step, draft.blocks[0]), transposes[1])
        a = load(draft, _oriented((m, k), transposes[0]), dtype, "shared", along[0])
        if draft.chance(0.15):
            a = convert(draft, a, dtype, "fragment")
        bs = [load(draft, _oriented((k, n), transposes[1]), dtype, "shared", along[1]) for _ in totals]
        for b, total in zip(bs, totals, strict=True):
            draft.grow(total, k * SMALL * SMALL, limit)
            with _maybe_conditional(draft):
                _gemm(draft, draft.read(a), draft.read(b), total, transposes, *options)
    for total in totals:
        draft.publish(total)


def convolution(draft):
    dtype = draft.pick("float16", "float16", "bfloat16", "float32")
    m, n, k = _rows(draft), draft.size(), draft.size()
    channels = k * draft.pick(1, 1, 2) if draft.chance(0.7) else draft.pick(3, 8, 24)
    window, stride = draft.pick((3, 3), (3, 3), (1, 1), (2, 3), (1, 3)), draft.pick(1, 1, 2, (2, 1))
    dilation, pad = draft.pick(1, 1, 1, 2), draft.pick(0, 1, 1, (1, 0), ((0, 1), (2, 1)))
    image = draft.tensor("Image", (draft.pick(1, 2, 3), draft.pick(5, 8, 13), draft.pick(6, 8, 11), channels), dtype)
    total = _accumulator(draft, (m, n), "float32")
    step = Counter(draft.name("k"), -(-window[0] * window[1] * channels // k), draft.pick(0, 2, 3))
    split = ", split=2" * (not draft.loops and draft.chance(0.2))
    with nested(draft, f"for {step.name} in T.Pipelined({step.count}, num_stages={step.stages}{split})", step):
        patches = draft.allocate("patches", (m, k), dtype, "shared")
        settings = f"{window}, {stride}, {dilation}, {pad}"
        draft.line(f"T.im2col({image}, {patches.name}, {draft.blocks[-1].name}, {step.name}, {settings})")
        transposed = draft.chance(0.5)
        weights = load(draft, _oriented((k, n), transposed), dtype, "shared", _oriented((step, None), transposed))
        draft.grow(total, k * SMALL * SMALL)
        _gemm(draft, patches.name, draft.read(weights), total, (False, transposed))
    draft.publish(total)


def attention(draft):
    """Two chained GEMMs with running row statistics. Signs and remainders stand in for the exponentials."""
    dtype = draft.pick("float16", "float16", "bfloat16")
    m, n, head_dim, width = _rows(draft), draft.size(), draft.size(), draft.size()
    query = load(draft, (m, head_dim), dtype, draft.pick("shared", "shared", "fragment"), (draft.blocks[0], None))
    total, row_sum = _accumulator(draft, (m, width), "float32"), _accumulator(draft, (m,), "float32")
    row_max = draft.allocate("row_max", (m,), "float32", "fragment", head_dim * SMALL * SMALL)
    draft.line(f"T.fill({row_max.name}, -3)")
    heading, step = pipelined(draft)
    with nested(draft, heading, step):
        keys = load(draft, (n, head_dim), dtype, "shared", (step, None))
        scores = draft.allocate("scores", (m, n), "float32", "fragment")
        decay = draft.allocate("decay", (m,), "float32", "fragment")
        _gemm(draft, draft.read(query), draft.read(keys), scores, (False, True), "clear_accum=True")
        s, p, d = scores.name, row_max.name, decay.name
        if draft.chance(0.5):
            with draft.parallel((m, n)):
                visible = f"{step.name} * {n} + j <= {draft.blocks[0].name} * {m} + i"
                draft.line(f"{s}[i, j] = T.if_then_else({visible}, {s}[i, j], -3)")
        draft.line(f"T.copy({p}, {d})")
        draft.line(f"T.reduce_max({s}, {p}, dim=1, clear=False)")
        with draft.parallel((m,)):
            draft.line(f"{d}[i] = T.if_then_else({d}[i] < {p}[i], -1, 1)")
            draft.line(f"{row_sum.name}[i] *= {d}[i]")
        with draft.parallel((m, n)):
            draft.line(f"{s}[i, j] = T.int32({s}[i, j] - {p}[i]) % 7 - 3")
        draft.line(f"T.reduce_sum({s}, {row_sum.name}, dim=1, clear=False)")
        with draft.parallel((m, width)):
            draft.line(f"{total.name}[i, j] *= {d}[i]")
        weights = convert(draft, scores, dtype, draft.pick("fragment", "fragment", "fragment", "shared"))
        values = load(draft, (n, width), dtype, "shared", (step, None))
        draft.grow(row_sum, n * SMALL)
        draft.grow(total, n * SMALL * SMALL)
        _gemm(draft, draft.read(weights), draft.read(values), total, (False, False))
    with draft.parallel((m, width)):
        draft.line(f"{total.name}[i, j] -= {row_sum.name}[i]")
    draft.grow(total, row_sum.bound)
    draft.publish(total)
    if draft.chance(0.5):
        draft.publish(row_max)
