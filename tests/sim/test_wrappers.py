"""Each wrapper of "ptx.cuh" against PyTorch, on the simulator and on the GPU.

The simulator and the compiler could share a misreading of the ISA. Running the same tests on hardware rules that out.
"""

import ctypes
import itertools
import re
from dataclasses import replace

import pytest
import torch

from tests.sim.by_hand import KERNELS, dtype_of, gemm, module_of, run, tiled
from tilewright.backends.cuda.module import INCLUDE, Im2colMode, Launch
from tilewright.errors import KernelFault
from tilewright.ir.expr import ONE
from tilewright.runtime import nvrtc
from tilewright.sim.sources import TWIN

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
PAIRS = [
    ("f16", "f16"),
    ("bf16", "bf16"),
    ("float", "float"),
    ("i8", "i8"),
    *itertools.product(("e4m3", "e5m2"), repeat=2),
]
MATRIX_MOVES = list(itertools.product((2, 4), (0, 1), (0, 1)))
# N, the types, then whether A is in registers, A is MN-major and B is MN-major.
WGMMA_FORMS = [
    *((128, "f16", "f16", 0, a_mn_major, b_mn_major) for a_mn_major in (0, 1) for b_mn_major in (0, 1)),
    (64, "bf16", "bf16", 1, 0, 1),
    (256, "f16", "f16", 1, 0, 0),
    *((24, a, b, in_registers, 0, 0) for a, b in PAIRS[1:] for in_registers in (0, 1)),
]
SPARSE_FORMS = [
    (128, "f16", "f16", 0, 1, 1, 1),
    *((24, a, b, in_registers, 0, 0, 1) for in_registers, (a, b) in zip(itertools.cycle((1, 0)), PAIRS)),
]
BARRIER_END = 65536 + 16


def suffix(*parts):
    return "_".join(map(str, parts))


def sum_type(a):
    return "int" if a == "i8" else "float"


def warps():
    moves = (
        f"TW_KERNEL(32, 1) matrices_{suffix(*move)}(const i16* x, i16* fragments, i16* back) "
        f"{{ move_matrices<{', '.join(map(str, move))}>(x, fragments, back); }}\n"
        for move in MATRIX_MOVES
    )
    mmas = (
        f"TW_KERNEL(32, 1) mma_{a}_{b}(const {a}* a, const {b}* b, {sum_type(a)}* c) {{ multiply(a, b, c); }}\n"
        f"TW_KERNEL(32, 1) mma_sparse_{a}_{b}(const {a}* a, const {b}* b, const u32* words, {sum_type(a)}* c) "
        "{ multiply_sparse(a, b, words, c); }\n"
        for a, b in PAIRS
    )
    return module_of("warps.cu", "".join((*moves, *mmas)))


def hopper():
    mmas = (
        f"TW_KERNEL(128, 1) wgmma_{suffix(n, a, b, *flags)}(const u32* image, const u64* steps, const u32* a, "
        f"const u32* metadata, {sum_type(a)}* c, int add) "
        f"{{ multiply<{n}, {sum_type(a)}, {a}, {b}, {', '.join(map(str, flags))}>"
        f"(image, steps, a, metadata, c, add); }} // form: {n} {a} {b} {' '.join(map(str, flags))}\n"
        for n, a, b, *flags in WGMMA_FORMS + SPARSE_FORMS
    )
    return module_of("hopper.cu", "".join(mmas))


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.skipif(not HAS_HOPPER, reason="needs an H100"))])
def on(request):
    return request.param


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, PyTorch's threads spend far longer waiting for each other than these references take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def integers(*shape, dtype=torch.int32):
    return torch.randint(0, 100, shape, dtype=dtype)


def operand(rows, row_bytes, c_type):
    """Values whose products sum exactly, and what the tensor cores make of them: TF32 drops 13 bits of float32."""
    dtype = dtype_of(c_type)
    exact = torch.randint(-3, 4, (rows, row_bytes // dtype.itemsize)).double()
    if dtype == torch.float32:
        return (exact.float().view(torch.int32) | 0x1FFF * (exact != 0).int()).view(dtype), exact
    return exact.to(dtype), exact


def scattered(kept, c_type):
    """The dense A that one sparse instruction's `kept` values give at random places, and each thread's metadata."""
    count = 1 if c_type == "float" else 2
    places = torch.rand(len(kept), kept.shape[1] // count, 2 * count).argsort()[..., :count]
    dense = torch.zeros(*places.shape[:2], 2 * count).double().scatter(2, places, kept.reshape(places.shape))
    nibbles = 4 + 10 * places[..., 0] if count == 1 else places[..., 0] + 4 * places[..., 1]
    rows = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8).view(len(kept) // 16, 2, 8, 2, -1)
    quads = rows.permute(0, 2, 3, 1, 4).reshape(len(kept) // 2, -1).view(torch.int32)
    return dense.flatten(1), torch.nn.functional.pad(quads, (0, 4 - quads.shape[1]))  # Unselected lanes hold zeros.


def swizzle(panel, span):
    """The bytes of `panel` as they lie in shared memory. Applied twice, it undoes itself."""
    offsets = torch.arange(panel.numel() * panel.element_size())
    return panel.contiguous().view(torch.uint8).flatten()[offsets ^ (offsets >> 3 & span - 16)]


def test_the_twin_has_every_wrapper_and_each_is_tested():
    wrappers = set(re.findall(r"TW_INLINE [^(]*?(\w+)\(", (INCLUDE / "ptx.cuh").read_text()))
    tested = "".join((KERNELS / file).read_text() for file in ("warps.cu", "hopper.cu", "gemm.cu"))
    assert len(wrappers) > 50
    assert {name for name in wrappers if not re.search(rf"\b{name}\(", TWIN.read_text())} == set()
    assert {name for name in wrappers if not re.search(rf"tw::{name}\b", tested)} == set()


@pytest.mark.parametrize("module", [warps(), hopper(), module_of("gemm.cu")], ids=["warps", "hopper", "gemm"])
def test_the_kernels_compile_for_the_gpu(module):
    name = re.search(r"TW_KERNEL\(.*?\) (\w+)", module.source)[1]
    binary = nvrtc.build(replace(module, launches=(Launch(name, (), ONE, 32, 0),)), ())
    assert name.encode() in binary.cubin


def test_threads_know_their_place(on):
    out = integers(3, 40)
    run(warps(), "positions", {"out": out, "base": -7, "scale": 2.5}, on=on, blocks=3, threads=40, dependent=True)
    assert out.equal((100 * torch.arange(3)[:, None] + torch.arange(40)).int())


def test_shuffles_and_votes_with_a_partial_last_warp(on):
    x, out, thread = integers(80), torch.zeros(6, 80, dtype=torch.int32), torch.arange(80)
    run(warps(), "lanes", {"x": x, "out": out}, on=on, threads=80)
    assert out[0].equal(x[thread // 32 * 32 + (thread * 3 + 1) % 16])
    assert out[1].equal(x[thread ^ 5])
    assert out[2].bool().equal(thread // 32 != 1)
    assert out[3, :64].view(2, 32).sum(1).tolist() == [1, 1]
    assert out[4].equal(x[thread ^ 2])
    assert out[5].equal(5 * (thread % 32 < 3).int())


def test_barriers_of_warp_and_block(on):
    x, out = integers(96), integers(96)
    run(warps(), "barriers", {"x": x, "out": out}, on=on, threads=96, shared_bytes=640)
    assert out.equal(torch.cat((x[:32], x[32:64] + x[:32].flip(0), x[64:])).flip(0))


def test_vectors(on):
    x, out = integers(512, dtype=torch.uint8), integers(4, 512, dtype=torch.uint8)
    run(warps(), "vectors", {"x": x, "out": out}, on=on, shared_bytes=1024)
    for row, count in zip(out, (2, 4, 8, 16), strict=True):
        assert row[: 32 * count].equal(x[: 32 * count].view(32, count).flip(0).flatten())


def test_masked_loads_give_zeros_and_touch_no_memory(on):
    x, out = integers(5, 4, dtype=torch.int32) + 1, torch.ones(160, dtype=torch.int32)
    run(warps(), "masked_loads", {"x": x, "out": out, "count": 5}, on=on)
    padded = torch.nn.functional.pad(x, (0, 0, 0, 27))
    assert out.equal(torch.cat([padded.flatten(), padded[:, 0]]))


def test_atomics(on):
    types = {"ints": torch.int32, "longs": torch.int64, "floats": torch.float32, "doubles": torch.float64}
    sums = {name: torch.zeros(3, dtype=dtype) for name, dtype in (types | {"halves": torch.float16}).items()}
    tickets, total = integers(2, 64), 2 * sum(range(64))
    run(warps(), "atomics", sums | {"tickets": tickets}, on=on, blocks=2, threads=64, shared_bytes=4)
    assert [values.tolist() for values in sums.values()] == [
        [-total, total, 3 * 128], [total << 32, 128 << 33, 0], [total / 2, 0, 0], [total / 4, 0, 0], [0, 64, 1],
    ]  # fmt: skip
    assert tickets.sort().values.tolist() == [list(range(64))] * 2


def test_vector_atomics(on):
    types = {"floats": torch.float32, "halves": torch.float16, "brains": torch.bfloat16}
    sums = {name: torch.zeros(2 if name == "floats" else 3, 8, dtype=dtype) for name, dtype in types.items()}
    run(warps(), "vector_atomics", sums, on=on)
    wanted = [[32 * (k + 1) * (k < count) for k in range(8)] for count in (2, 4, 8)]
    assert all(each.tolist() == wanted[: len(each)] for each in sums.values())


def test_asynchronous_copies_fill_with_zeros(on):
    x, out = integers(128), integers(224)
    run(warps(), "copies", {"x": x, "out": out}, on=on, shared_bytes=896)
    exists = torch.arange(32)[:, None] % 3 != 0
    assert out.equal(torch.cat([(x[: 32 * words].view(32, words) * exists).flatten() for words in (4, 2, 1)]))


@pytest.mark.parametrize(("count", "load_transposed", "store_transposed"), MATRIX_MOVES)
def test_ldmatrix_and_stmatrix(on, count, load_transposed, store_transposed):
    x = torch.randperm(64 * count, dtype=torch.int16).view(count, 8, 8)
    arguments = {"x": x, "fragments": torch.zeros(32, count, 2, dtype=x.dtype), "back": torch.zeros_like(x)}
    run(warps(), f"matrices_{suffix(count, load_transposed, store_transposed)}", arguments, on=on, shared_bytes=1024)
    assert arguments["fragments"].equal((x.mT if load_transposed else x).reshape(count, 32, 2).transpose(0, 1))
    assert arguments["back"].equal(x.mT if load_transposed != store_transposed else x)


@pytest.mark.parametrize(("a_type", "b_type"), PAIRS)
def test_mma(on, a_type, b_type):
    (a, exact_a), (b, exact_b) = operand(16, 32, a_type), operand(8, 32, b_type)
    c = integers(16, 8, dtype=torch.int32 if a_type == "i8" else torch.float32)
    expected = c + exact_a @ exact_b.T
    run(warps(), f"mma_{a_type}_{b_type}", {"a": a, "b": b, "c": c}, on=on)
    assert c.double().equal(expected)


@pytest.mark.parametrize(("a_type", "b_type"), PAIRS)
def test_sparse_mma(on, a_type, b_type):
    (a, exact_a), (b, exact_b) = operand(16, 32, a_type), operand(8, 64, b_type)
    dense, words = scattered(exact_a, a_type)
    c = torch.zeros(16, 8, dtype=torch.int32 if a_type == "i8" else torch.float32)
    run(warps(), f"mma_sparse_{a_type}_{b_type}", {"a": a, "b": b, "words": words, "c": c}, on=on)
    assert c.double().equal(dense @ exact_b.T)


def test_undefined_sparse_metadata_is_a_fault():
    a, b, words = torch.ones(16, 16).half(), torch.ones(8, 32).half(), torch.full((32,), 0x44454444, dtype=torch.int32)
    with pytest.raises(KernelFault, match="row 8 has the undefined nibble 5"):
        run(warps(), "mma_sparse_f16_f16", {"a": a, "b": b, "words": words, "c": torch.zeros(16, 8)})


def test_mma_of_doubles(on):
    a, b, c = (torch.randint(-(2**20), 2**20, shape).double() for shape in ((16, 4), (8, 4), (16, 8)))
    expected = c + a @ b.T
    run(warps(), "mma_of_doubles", {"a": a, "b": b, "c": c}, on=on)
    assert c.equal(expected)


def test_approximations(on):
    x, out = torch.rand(32) * 4 + 0.01, torch.ones(7, 32)
    run(warps(), "approximations", {"x": x, "out": out}, on=on)
    torch.testing.assert_close(out[1], x.tanh(), rtol=2**-11, atol=0)
    expected = torch.stack((x.exp2(), x.sqrt(), x.rsqrt(), 1 / x, 3 / x, torch.zeros(32)))
    torch.testing.assert_close(out[[0, 2, 3, 4, 5, 6]], expected, rtol=2**-21, atol=0)


def test_rounding_to_tf32_takes_ties_away_from_zero(on):
    x = torch.tensor([2048.9, 2049, -2049, 2051, 4095, 0, torch.inf, -torch.inf]).repeat(4)
    run(warps(), "to_tf32", {"x": x}, on=on)
    assert x.tolist() == [2048, 2050, -2050, 2052, 4096, 0, torch.inf, -torch.inf] * 4


def test_a_product_toward_zero_truncates_and_never_overflows(on):
    x = torch.tensor([2**23 + 1, -(2**23) - 1, 3e38, -torch.inf]).repeat(8)
    run(warps(), "times_three_toward_zero", {"x": x}, on=on)
    assert x.tolist() == [3 * 2**23 + 2, -3 * 2**23 - 2, torch.finfo().max, -torch.inf] * 8


def test_print(on, capfd):
    run(warps(), "greet", {"number": 7, "limit": 7}, on=on)
    ctypes.CDLL(None).fflush(None)  # The driver prints through the C library.
    assert capfd.readouterr().out == "7 is 3.5%\n"


def test_fail():
    """Only on the simulator: on a GPU a trap ends the process's context."""
    with pytest.raises(KernelFault, match="100% too large") as raised:
        run(warps(), "greet", {"number": 8, "limit": 7})
    assert "tw::fail" in raised.value.span.text


@pytest.mark.parametrize("size", [2, 5, 16])
def test_blocks_of_a_cluster_reach_each_other(on, size):
    x, out = integers(2, size, 32, 4), integers(2, size, 32, 4)
    run(warps(), "ring", {"x": x, "out": out}, on=on, blocks=2 * size, cluster=size, shared_bytes=520)
    expected = x.roll(1, 1)
    expected[..., :2] += 4 * torch.arange(32)[:, None]
    assert out.equal(expected)
    x, out = (integers(2, size, 32, dtype=torch.int16) for _ in range(2))
    run(warps(), "element_ring", {"x": x, "out": out}, on=on, blocks=2 * size, cluster=size, shared_bytes=72)
    assert out.equal(x.roll(1, 1).flip(2))


def test_a_block_of_a_cooperative_launch_may_wait_for_a_later_one(on):
    tensors = {name: torch.zeros(1, dtype=torch.int64) for name in ("turn", "digits")}
    run(warps(), "relay", tensors, on=on, blocks=3, threads=1, persistent=True, cooperative=True)
    assert tensors["digits"].item() == 210


def test_a_barrier_waits_for_asynchronous_copies(on):
    x, image = integers(32, 16, dtype=torch.uint8), torch.zeros(32, 16, dtype=torch.uint8)
    run(hopper(), "signalled_copies", {"x": x, "image": image}, on=on, shared_bytes=BARRIER_END)
    assert image.equal(x.flip(0))


@pytest.mark.parametrize(
    ("dtype", "shape", "box", "start", "span"),
    [
        (torch.int32, (37,), (16,), (28,), 16),
        (torch.int16, (20, 99), (16, 64), (-3, 64), 128),
        (torch.int16, (20, 99), (24, 32), (5, -8), 64),
        (torch.uint8, (3, 9, 50), (2, 8, 32), (2, 4, 32), 32),
        (torch.int64, (2, 3, 4, 5), (2, 2, 3, 6), (0, -1, 2, 0), 16),
        (torch.int32, (2, 3, 2, 5, 8), (3, 1, 2, 4, 8), (0, 2, 0, 2, 0), 32),
    ],
)
def test_tma_loads_a_swizzled_box_with_zeros_outside(on, dtype, shape, box, start, span):
    x = (integers(*shape[:-1], 128, dtype=dtype) + 1)[..., : shape[-1]]
    padded = torch.nn.functional.pad(x, [n for side in reversed(box) for n in (side, side)])
    expected = swizzle(
        padded[tuple(slice(at + side, at + 2 * side) for at, side in zip(start, box, strict=True))], span
    )
    image = torch.zeros_like(expected)
    coordinates = dict(itertools.zip_longest("abcde", reversed(start), fillvalue=0))
    arguments = {"x": x, "image": image, "bytes": image.numel(), "rank": x.ndim, **coordinates}
    parameters = (tiled(0, x, box, span), *range(1, 9))
    run(hopper(), "load_box", arguments, on=on, parameters=parameters, shared_bytes=BARRIER_END)
    assert image.equal(expected)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "first"),
    [
        ((3, 3), (1, 1), (1, 1), 0),
        ((3, 3), (2, 2), (1, 1), 7),
        ((2, 5), (3, 1), (0, 2), 33),
        ((1, 1), (1, 2), (0, 0), 50),
    ],
)
def test_im2col_runs_on_across_rows_and_images(on, kernel, stride, padding, first):
    x, pixels, channel = integers(2, 7, 9, 40, dtype=torch.int16) + 1, 48, 32
    padded = torch.nn.functional.pad(x, (0, 24, padding[1], padding[1], padding[0], padding[0]))[..., channel:]
    windows = padded.unfold(1, kernel[0], stride[0]).unfold(2, kernel[1], stride[1])
    n, row, column = map(int, torch.unravel_index(torch.tensor(first), windows.shape[:3]))
    lower = (-padding[1], -padding[0])
    mode = Im2colMode(lower, (padding[1] - kernel[1] + 1, padding[0] - kernel[0] + 1), (1, stride[1], stride[0], 1))
    parameters = (replace(tiled(0, x, (pixels, 32), 64), im2col=mode), *range(1, 9))
    for tap_y, tap_x in itertools.product(*map(range, kernel)):
        rows = torch.nn.functional.pad(windows[..., tap_y, tap_x].reshape(-1, 32), (0, 0, 0, pixels))
        expected = swizzle(rows[first : first + pixels], 64)
        image = torch.zeros_like(expected)
        place = {"c": channel, "x": column * stride[1] + lower[0], "y": row * stride[0] + lower[1], "n": n}
        arguments = {"input": x, "image": image, "bytes": image.numel(), **place, "tap_x": tap_x, "tap_y": tap_y}
        run(hopper(), "load_pixels", arguments, on=on, parameters=parameters, shared_bytes=BARRIER_END)
        assert image.equal(expected)


def test_multicast_reaches_the_blocks_of_its_mask(on):
    x, image = integers(64, 32, dtype=torch.uint8), torch.zeros(2, 4, 2, 256, dtype=torch.uint8)
    options = {"parameters": (tiled(0, x, (8, 32)), 1), "blocks": 8, "cluster": 4, "shared_bytes": BARRIER_END}
    run(hopper(), "multicast", {"x": x, "image": image}, on=on, **options)
    assert image.equal(x.view(2, 4, 256)[:, torch.tensor([[0, 2], [1, 3], [0, 2], [1, 3]])])


def test_tma_store_clips_rows_exactly_and_columns_to_16_bytes(on):
    box, out = integers(16, 64, dtype=torch.int16) + 1, torch.zeros(24, 128, dtype=torch.int16)
    arguments = {"out": out, "image": swizzle(box, 128), "bytes": 2048, "x": 64, "y": 8}
    parameters = (tiled(0, out[:20, :99], (16, 64), 128), 1, 2, 3, 4)
    run(hopper(), "store_box", arguments, on=on, parameters=parameters, shared_bytes=2048)
    assert out.equal(torch.nn.functional.pad(box[:12, :40], (64, 24, 8, 4)))


def test_tma_adds_a_box_to_the_elements_that_exist(on):
    box, out = integers(16, 32, dtype=torch.float32), torch.ones(24, 64)
    arguments = {"out": out, "image": swizzle(box, 128).view(torch.float32), "x": 32, "y": 8}
    parameters = (tiled(0, out[:20, :52], (16, 32), 128), 1, 2, 3)
    run(hopper(), "add_box", arguments, on=on, parameters=parameters, shared_bytes=2048)
    assert out.equal(1 + torch.nn.functional.pad(box[:12, :20], (32, 12, 8, 4)))


def stage(matrix, mn_major, span, address, first_row=0):
    """The image of an operand with rows along M or N, and its descriptor at each of four steps."""
    stored = (matrix.T if mn_major else matrix).contiguous().view(torch.uint8)
    panel = len(stored) * span
    image = swizzle(torch.stack(stored.split(span, dim=1)), span)
    if mn_major:
        leading, stride = (128, panel) if span == 16 else (panel, 8 * span)
        steps = [16 * span * i for i in range(4)]
    else:
        leading, stride = panel if span == 16 else 16, 8 * span
        steps = [32 * i // span * panel + 32 * i % span + first_row * span for i in range(4)]
    fields = {16: 0, 128: 1, 64: 2, 32: 3}[span] << 62 | stride >> 4 << 32 | leading >> 4 << 16
    return torch.nn.functional.pad(image, (0, 32768 - len(image))), [fields | (address + step) >> 4 for step in steps]


def check_wgmma(on, form, span, accumulate, first_row=0):
    n, a_type, b_type, _, a_mn_major, b_mn_major, *sparse = form
    (a, exact_a), (b, exact_b) = operand(80 if first_row else 64, 128, a_type), operand(n, 128, b_type)
    (a_image, a_steps), (b_image, b_steps) = stage(a, a_mn_major, span, 0, first_row), stage(b, b_mn_major, span, 32768)
    c = integers(64, n, dtype=torch.int32 if a_type == "i8" else torch.float32)
    words = torch.zeros(256, dtype=torch.int32)
    if sparse:
        dense, quads = zip(*(scattered(step, a_type) for step in exact_a.chunk(4, dim=1)[:2]), strict=True)
        exact_a, words = torch.cat(dense, dim=1), torch.cat(quads)
    expected = c * accumulate + exact_a[first_row : first_row + 64] @ exact_b.T
    steps = torch.tensor([(bits ^ 1 << 63) - (1 << 63) for bits in a_steps + b_steps])
    arguments = {"image": torch.cat((a_image, b_image)), "steps": steps, "a": a, "metadata": words}
    arguments |= {"c": c, "add": accumulate}
    run(hopper(), f"wgmma_{suffix(*form)}", arguments, on=on, threads=128, shared_bytes=65536)
    assert c.double().equal(expected)


@pytest.mark.parametrize("form", WGMMA_FORMS, ids=lambda form: suffix(*form))
def test_wgmma_with_every_swizzle(on, form):
    for span, accumulate in ((128, 1), (64, 0), (32, 1), (16, 0)):
        check_wgmma(on, form, span, accumulate)


@pytest.mark.parametrize("form", SPARSE_FORMS, ids=lambda form: suffix(*form))
def test_sparse_wgmma(on, form):
    for span, accumulate in ((128, 1), (64, 0)):
        check_wgmma(on, form, span, accumulate)


@pytest.mark.parametrize(("span", "first_row"), [(128, 3), (64, 13)])
def test_wgmma_starts_at_any_row_of_a_panel(on, span, first_row):
    check_wgmma(on, WGMMA_FORMS[0], span, 1, first_row)


def test_a_warp_specialised_gemm_on_ragged_sizes(on):
    c, expected = gemm("NONE", on=on)
    assert c.equal(expected)
