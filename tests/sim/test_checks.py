"""Each check of the simulator: the right kernel passes, and the one with a planted fault is caught and explained."""

import ctypes
from dataclasses import replace

import pytest
import torch

from tests.sim.by_hand import allocations, gemm, module_of, run, tiled
from tilewright.errors import ArgumentError, KernelFault
from tilewright.ir.expr import exprs
from tilewright.runtime import simulated
from tilewright.runtime.cxx import build_library
from tilewright.sim import abi, sources

X = torch.arange(64, dtype=torch.int32)
TILE = allocations(tile=(0, 512))
# Threads, buffers, and the right result.
KERNELS = {
    "reverse": (64, allocations(tile=(0, 256), spare=(256, 256), later=(0, 256)), X.flip(0)),
    "swap": (32, TILE, X[:32] ^ 1),
    "hand_over": (64, allocations(tile=(0, 256), barriers=(256, 16)), 3 * X[:32].flip(0) + 3),
    "benign": (64, TILE, 74 + X.flip(0)),
    "prefetch": (64, TILE, X ^ 1),
    "diverge": (64, (), X ^ 1),
    "arithmetic": (32, (), X[:32]),
    "registers": (128, TILE, torch.full((128,), 17, dtype=torch.int32)),
    "scopes": (128, TILE, torch.full((128,), 17, dtype=torch.int32)),
}


@pytest.fixture(params=["0", "1", "2"])
def any_seed(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SIM_SEED", request.param)


def plant(name, planted, **options):
    threads, buffers, expected = KERNELS[name]
    arguments = {"x": X, "out": torch.zeros_like(expected), "planted": planted}
    run(module_of("faults.cu"), name, arguments, threads=threads, shared_bytes=1024, allocations=buffers, **options)
    return arguments["out"]


@pytest.mark.parametrize("name", KERNELS)
def test_the_right_kernels_pass(any_seed, name):
    assert plant(name, 0).equal(KERNELS[name][2])


def test_a_proxy_fence_may_follow_the_barrier():
    assert plant("registers", 10).equal(KERNELS["registers"][2])


@pytest.mark.parametrize(
    ("name", "planted", "message", "line"),
    [
        ("reverse", 1, "uninitialised: a load by thread 56 of block 0 reads byte 28 of `TILE`", "tw::load(tile"),
        ("reverse", 2, "race: .* of `TILE`", "(tile + "),
        ("reverse", 3, "out of bounds: a load by thread 0 .* of `TILE`, which has 256 bytes", "tw::load(tile"),
        ("reverse", 4, "race: .* of `TILE` at the same time as a (load|store)", "(tile + "),
        ("reverse", 5, "uninitialised: .* of `LATER`.*what `TILE`, which shares the storage, left", "tw::load(later"),
        ("reverse", 6, "race: a store .* of `LATER` at the same time as a store", "tw::store(later"),
        ("reverse", 7, "out of bounds: .* byte 512 of shared memory, where there is no buffer", "(512)"),
        ("reverse", 8, "misaligned: a load .* byte 8 of `TILE` .* multiple of 16", "load_vector"),
        ("swap", 1, r"race: a load .* `TILE` at the same time as a store.*faults.cu:\d+", "lane ^ 1"),
        ("hand_over", 1, "race: a store .* of `TILE` at the same time as a load", "tw::store(tile"),
        ("hand_over", 2, "uninitialised: .* mbarrier at byte . of `BARRIERS`", "barrier_wait"),
        ("hand_over", 3, "deadlock.*threads 0-31 .* 32 of 32 arrivals.*threads 32-63 .* byte 8 of `BARRIERS`", "wait"),
        ("benign", 1, "race: (a load .* of `TILE`.* an atomic|an atomic .* of `TILE`.* a load)", "(tile"),
        ("prefetch", 1, "missing wait: a load .* `TILE` while a cp.async may be in flight", "thread ^ 1"),
        ("prefetch", 2, r"out of bounds: .* reads element \d+ of `x`, which spans 64", "x + 64"),
        ("prefetch", 3, "missing wait: a load .* `TILE` while a cp.async may be in flight", "thread ^ 1"),
        ("prefetch", 4, "race: a load .* `TILE` at the same time as a cp.async", "thread ^ 1"),
        ("diverge", 1, r"divergence: warp 0 waits at a barrier that thread \d+ of block 0 exits without", "sync_block"),
        ("diverge", 2, "divergence: .*thread 40", "sync_block"),
        ("diverge", 3, "divergence: .* reaches a barrier while thread .* waits in a barrier", "sync_block"),
        ("diverge", 4, "divergence: .*sync_warp", "tw::s"),
        ("diverge", 5, "deadlock.*for barrier ., which 32 of 64 threads have reached", "sync_named"),
        ("diverge", 6, "divergence: barrier 1 is for .. threads here, but for ..", "sync_named"),
        ("diverge", 7, "divergence: warp . of block 0 arrives at barrier 2 twice", "arrive_named"),
        ("diverge", 8, "deadlock: .* keeps reading a location that no running thread changes", "while"),
        ("arithmetic", 1, "out of bounds: thread 3 of block 0 indexes a register array", "zero"),
        ("arithmetic", 2, "crash: .* used a pointer without a tw:: wrapper", "zero"),
        ("registers", 1, "missing proxy fence: a wgmma .* of `TILE`.*a store by", "wgmma_from_registers"),
        ("registers", 2, "missing wgmma_fence: .* wrote the accumulator", "wgmma_from_registers"),
        ("registers", 3, "missing wgmma_fence: .* wrote the A registers", "wgmma_from_registers"),
        ("registers", 4, "divergence: warps 0 and 3 of block 0 differ", "wgmma_wait"),
        ("registers", 5, "missing wait: .* used an accumulator", "sums[2] *= 2"),
        ("registers", 6, "missing wait: .* changed the A registers", "wgmma_wait"),
        ("registers", 7, "missing wait: .* used an accumulator", "2 * sums[0]"),
        ("registers", 8, "missing wait: a store .* of `TILE` while a wgmma may be in flight", "f16(3.0f)"),
        ("registers", 9, "missing wait: .* exits while its wgmma is in flight", "wgmma_from_registers"),
        ("registers", 11, "out of bounds: a wgmma", "wgmma_from_registers"),
        ("registers", 12, "missing wait: .* used an accumulator", "tw::max(sums[0]"),
    ],
)
def test_a_planted_fault_is_caught(any_seed, name, planted, message, line):
    with pytest.raises(KernelFault, match=f"(?s){message}") as raised:
        plant(name, planted)
    assert line in raised.value.span.text


def test_the_right_pipeline_passes(any_seed):
    assert torch.equal(*gemm("NONE"))


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ("SKIP_FULL_WAIT", "(missing wait|uninitialised): a wgmma .* of `._TILES`"),
        ("SKIP_EMPTY_WAIT", "(missing wait|race): a TMA load .* of `._TILES`|deadlock"),
        ("RELEASE_EARLY", "(missing wait|race): a TMA load .* of `._TILES`.* a wgmma"),
        ("EXPECT_TOO_MUCH", "deadlock.* of `FULL` in block 0, whose phase 0 lacks 0 of 1 arrivals and 16 bytes"),
        ("EXPECT_TOO_LITTLE", "missing wait: a wgmma .* of `B_TILES`.* while a TMA load|deadlock.*-4096 bytes"),
        ("SKIP_INIT_FENCE", "missing proxy fence: a TMA load signals the mbarrier at byte 0 of `FULL`"),
        ("SKIP_FIRST_BARRIER", "mbarrier at byte 0 of `FULL`|which may not have started"),
        ("SKIP_LAST_BARRIER", "missing wait: .*(exits while .* may still signal it|which has exited)"),
        ("SKIP_PROXY_FENCE", "missing proxy fence: a TMA store .* of `SUBTILES`"),
        ("SKIP_WARP_SYNC", "race: a TMA store .* of `SUBTILES`"),
        ("SKIP_SUBTILE_WAIT", "missing wait: a store .* of `SUBTILES`.* while a TMA store may be in flight"),
        ("SKIP_LAST_STORE_WAIT", "missing wait: .* exits while its TMA store may still be reading"),
        ("SKIP_WGMMA_WAIT", "missing wait: .* used an accumulator"),
        ("SKIP_WGMMA_FENCE", "missing wgmma_fence: none comes before"),
        ("GROW_TOO_MUCH", "deadlock.*for 240 registers each"),
    ],
)
def test_a_fault_in_a_pipeline_is_caught(any_seed, planted, message):
    with pytest.raises(KernelFault, match=f"(?s){message}"):
        gemm(planted)


def gather(x, index, width=1):
    out = torch.zeros(32, dtype=torch.int32)
    run(module_of("faults.cu"), "gather", {"x": x, "out": out, "index": index, "width": width})
    return out[0].item()


def test_global_accesses_are_held_to_their_own_tensor():
    view = X.view(8, 8)[1:4, 2:7]
    assert (gather(view, 20), gather(view.T, 8), gather(X[4:], 4, 4), gather(X[:1].expand(9), 0)) == (30, 18, 8, 0)
    for x, index, width, message in [
        (view, -1, 1, "out of bounds: thread 0 of block 0 reads element -1 of `x`"),
        (view, 21, 1, "out of bounds: .* element 21 of `x`, which spans 21"),
        (view, 5, 1, "out of bounds: .* offset 5 of `x`, which lies between the elements"),
        (X[:6], 4, 4, "out of bounds: .* element 6 of `x`"),
        (X[:0], 0, 1, "out of bounds: .* which spans 0"),
        (X, 2**31 - 1, 1, "out of bounds: .* element 2147483647 of `x`"),
        (X[1:], 0, 4, "misaligned: .* 16 bytes at byte 0 of `x`"),
    ]:
        with pytest.raises(KernelFault, match=message):
            gather(x, index, width)


def load_box(x, tensor_map, column=0):
    arguments = {"x": x, "image": torch.zeros(256, dtype=torch.uint8), "bytes": 256, "rank": 2}
    arguments |= dict.fromkeys("abcde", 0) | {"a": column}
    run(module_of("hopper.cu"), "load_box", arguments, parameters=(tensor_map, *range(1, 9)), shared_bytes=65544)
    return arguments["image"].view(torch.int32)


def test_tma_has_the_limits_of_the_hardware():
    x = X.view(8, 8)
    good = tiled(0, x, (8, 8))
    assert load_box(x, good).equal(X)
    for arguments, message in [
        ((x, good, 2), "misaligned: a TMA box starts at column 2 of `x`"),
        ((x[:, 1:], good), "must start at a multiple of 16 bytes"),
        ((x, replace(good, strides=exprs((24,)))), "strides must be multiples of 16 bytes"),
        ((x, replace(good, sizes=exprs((8, 0)))), "sizes must be 1 to"),
        ((x, replace(good, box=(8, 257))), "exceeds"),
        ((x, replace(good, box=(6, 8))), "multiple of 16 bytes, not 24"),
        ((x, replace(good, box=(16, 4), swizzle=32)), "more than the swizzle span"),
        ((x, tiled(0, X, (64,))), "a 2-dimensional tiled access of `x`, whose map is 1-dimensional"),
        ((x[:7], good), "out of bounds: .* element 56 of `x`"),
    ]:
        with pytest.raises(KernelFault, match=message):
            load_box(*arguments)


@pytest.mark.parametrize(
    ("columns", "row", "message"), [(6, 0, "clips columns only to 16 bytes"), (8, -1, "negative coordinate")]
)
def test_a_tma_store_stays_inside_its_tensor(columns, row, message):
    out = torch.zeros(8, 8, dtype=torch.int32)[:, :columns]
    arguments = {"out": out, "image": X, "bytes": 256, "x": 0, "y": row}
    with pytest.raises(KernelFault, match=message):
        run(
            module_of("hopper.cu"),
            "store_box",
            arguments,
            parameters=(tiled(0, out, (8, 8)), 1, 2, 3, 4),
            shared_bytes=256,
        )


def test_a_kernel_cannot_read_back_its_tma_store():
    out = torch.zeros(64, dtype=torch.int32)
    options = {"parameters": (tiled(0, out, (32,)), 0, 1), "shared_bytes": 128}
    run(module_of("hopper.cu"), "store_and_read", {"out": out, "index": 32}, **options)
    assert out.tolist() == [1] * 32 + [0] * 32
    with pytest.raises(KernelFault, match="reads element 31 of `out` while a TMA store may be in flight"):
        run(module_of("hopper.cu"), "store_and_read", {"out": out, "index": 31}, **options)


def test_a_dependent_kernel_must_wait_for_its_predecessor():
    with pytest.raises(KernelFault, match="reads `x` before await_previous_kernel"):
        plant("swap", 0, dependent=True)


def test_a_launch_that_the_driver_would_refuse():
    with pytest.raises(KernelFault, match="3 blocks do not make whole clusters of 2"):
        plant("swap", 0, blocks=3, cluster=2)


def test_a_spinning_thread_lets_the_others_run(any_seed):
    flag = torch.zeros(1, dtype=torch.int32)
    run(module_of("faults.cu"), "spin", {"flag": flag}, threads=64)
    assert flag.item() == 1


def test_an_endless_loop_is_ended():
    with pytest.raises(KernelFault, match="endless loop: thread 0 of block 0"):
        plant("arithmetic", 3)


def test_a_bad_seed_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SIM_SEED", "random")
    with pytest.raises(ArgumentError, match="TILEWRIGHT_SIM_SEED must be a whole number"):
        plant("swap", 0)


def test_the_fibers_of_other_processors(monkeypatch):
    source = sources.core_source()
    core = build_library(source.text, include=source.include, flags=(*source.flags, "-O0", "-DTW_PORTABLE_FIBERS"))
    core.tw_resume.restype = ctypes.POINTER(abi.Outcome)
    monkeypatch.setattr(simulated, "_core", lambda: core)
    assert plant("hand_over", 0).equal(KERNELS["hand_over"][2])
    with pytest.raises(KernelFault, match="register array"):
        plant("arithmetic", 1)
