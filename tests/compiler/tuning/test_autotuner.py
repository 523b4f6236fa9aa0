"""The autotuner. The clock is scripted, so that no test depends on how fast anything is."""

import threading

import pytest
import torch
from tilewright.autotuner import AutoTuner, set_autotune_inputs

import tilewright as tw
import tilewright.language as T
from tilewright.compiler.tuning import search
from tilewright.compiler.tuning.rehearsal import Rehearsal, may_crash
from tilewright.errors import ArgumentError

MILLISECONDS = {8: 3.0, 16: 2.0, 32: 5.0, 64: 1.0}
TILES = [{"tile": tile} for tile in (8, 16, 32)]
WRONG = {"tile": 64, "gain": 3}
LAZY = {"tile": 64, "blocks": 1}  # It writes only half of its output.


def double(size=128, tile=8, gain=2, blocks=None):
    assert tile > 0, "a tile must be positive"

    @T.prim_func
    def main(X: T.Tensor((size,)), Y: T.Tensor((size,))):
        with T.Kernel(blocks or T.ceildiv(size, tile), threads=32) as block:
            for i in T.Parallel(tile):
                Y[block * tile + i] = gain * X[block * tile + i]

    return main


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The tiles of the kernels that have been timed. Each test has tuning results of its own."""
    tiles, key = [], search.Search.key

    def do_bench(call, *budgets, **options):
        call()
        if not isinstance(call.func, tw.JITKernel):
            return 9.0
        tiles.append(call.func.program.kernels[0].body[0].extents[0].value)
        return MILLISECONDS[tiles[-1]]

    monkeypatch.setattr(search, "do_bench", do_bench)
    monkeypatch.setattr(search.Search, "key", lambda self: [str(tmp_path), *key(self)])
    return tiles


def tuned(configs, factory=double, **settings):
    return tw.autotune(configs=configs, **settings)(tw.jit(out_idx=[-1], target="cpu")(factory))


def tuner(configs, factory=double, **settings):
    return (
        AutoTuner.from_kernel(factory, configs)
        .set_compile_args(out_idx=[-1], target="cpu")
        .set_profile_args(**settings)
    )


def test_the_fastest_wins_and_is_remembered_in_memory_and_on_disk(timed):
    def reference(x):
        return 2 * x

    make, state = tuned(TILES, ref_prog=reference), torch.get_rng_state()
    kernel = make()
    assert (kernel.config, kernel.latency, kernel.ref_latency) == ({"tile": 16}, 2.0, 9.0)
    assert torch.equal(kernel(torch.ones(128)), torch.full((128,), 2.0))
    assert torch.equal(torch.get_rng_state(), state)
    assert make() is kernel
    assert tuned(TILES, ref_prog=reference)().config == {"tile": 16}
    assert timed == [8, 16, 32]


def test_passing_a_tuned_parameter_turns_tuning_off(timed):
    make = tuned(lambda size: TILES)
    assert make(128, tile=32).config is make(128, 32).config is None
    assert not timed


@pytest.mark.parametrize("reference", [lambda x: 2 * x, None], ids=["reference", "majority"])
def test_a_fast_but_wrong_candidate_is_skipped(timed, reference):
    result = tuner([WRONG, *TILES, LAZY], ref_prog=reference).run()
    assert result.config == {"tile": 16}
    assert [config for config, reason in result.skipped if "differ" in reason] == [WRONG, LAZY]
    assert result.libcode == result.kernel.get_kernel_source()


def test_a_winner_from_the_disk_must_still_agree_with_the_reference(timed):
    def times(gain):
        return lambda x: gain * x

    winners = [tuner([*TILES, WRONG], ref_prog=times(gain)).run().config for gain in (3, 2)]
    assert winners == [WRONG, {"tile": 16}]


def test_checks_can_be_replaced_or_skipped(timed):
    def same_signs(got, wanted):
        assert torch.equal(got[0].sign(), wanted[0].sign())

    assert tuned([*TILES, WRONG], skip_check=True)().config == WRONG
    assert tuned([*TILES, LAZY, WRONG], ref_prog=lambda x: x, manual_check_prog=same_signs)().config == WRONG


def test_a_candidate_that_fails_or_hangs_is_skipped_with_its_reason(timed, caplog):
    release = threading.Event()

    def factory(tile):
        if tile == 64:
            release.wait()
        return double(tile=tile)

    tuner(TILES[:1]).run()  # Fills the cache, so that the short timeout below is ample.
    result = tuner([{"tile": 0}, {"tile": 64}, {"tile": 8}], factory).run(timeout=2)
    release.set()
    assert result.config == {"tile": 8}
    assert "a tile must be positive" in result.skipped[0][1]
    assert "more than 2 s" in result.skipped[1][1]
    assert "{'tile': 0}" in caplog.text
    with pytest.raises(tw.TilewrightError, match=r"(?s)none of the 1 candidates.*a tile must be positive"):
        tuner([{"tile": 0}]).run()


def test_an_eager_function_is_tuned_on_copies_of_its_arguments(timed):
    @tw.autotune(configs=TILES)
    @tw.jit(target="cpu")
    def add_to(X, amount: T.float32, tile: int = 8):
        size = T.dynamic("size")
        X: T.Tensor[[size], T.float32]
        with T.Kernel(T.ceildiv(size, tile), threads=32) as block:
            for i in T.Parallel(tile):
                X[block * tile + i] += amount

    x = torch.zeros(50)
    add_to(x, 1.0)
    add_to(x, 0.5)
    assert x.tolist() == [1.5] * 50
    assert add_to.compile(x, 2.0).config == {"tile": 16}
    assert len(timed) == 3
    add_to(x[:20], 1.0)
    assert len(timed) == 6


def test_inputs_come_from_the_caller_or_a_supply_function(timed):
    seen, x = [], torch.arange(128.0)

    def reference(x):
        seen.append(x.clone())
        return x.mul_(2)

    with set_autotune_inputs([x]):
        tuned(TILES[:1], ref_prog=reference)()
    tuned(TILES[:1], ref_prog=reference, supply_prog=lambda params: [torch.ones(each.shape) for each in params])()
    assert [seen[0].sum(), seen[-1].sum(), x.sum()] == [8128, 128, 8128]


def test_do_not_specialize_reuses_a_search_and_configs_may_carry_options(timed):
    config = {"tile": 8, "pass_configs": {"tl.enable_fast_math": True}}
    make = tuned([config], do_not_specialize=["size"])
    assert [make(size).params[0].shape for size in (128, 64)] == [[128], [64]]
    assert make(64).config == config
    assert make(64)._builds.options.fast_math
    assert timed == [8]


def test_early_stop_only_glances_at_a_slow_candidate(timed):
    assert tuned(TILES[1:], early_stop=True)().config == tuned(TILES[:2], early_stop=True)().config == {"tile": 16}
    assert timed == [16, 32, 8, 16, 16]


def test_a_search_with_the_real_clock(target, device):
    make = tw.autotune(configs=TILES[:2], warmup=1, rep=1)(tw.jit(out_idx=[-1], target=target)(double))
    kernel = make(32)
    assert kernel.latency > 0
    assert kernel(torch.ones(32, device=device)).tolist() == [2] * 32


def test_misuse_is_refused():
    for attempt, message in [
        (lambda: tuned([{"tiel": 8}])(), "`tiel`, which is not a parameter"),
        (lambda: tuned([])(), "one or more dicts"),
        (lambda: tuned(TILES, reps=3), "no option `reps`"),
        (lambda: tw.autotune(configs=TILES)(double), "needs a @tw.jit function"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            attempt()


def wild(tile=8, reach=0, spin=False, abort=False):
    @T.prim_func
    def main(X: T.Tensor((128,)), Y: T.Tensor((128,))):
        with T.Kernel(128 // tile, threads=32) as block:
            held = T.alloc_shared((tile,), "float32")
            for i in T.Parallel(tile):
                held[i] = 2 * X[block * tile + i]
            for i in T.Parallel(tile):
                Y[block * tile + i] = held[i + T.cast(X[i] < 5, "int64") * reach]
            while spin and X[0] < 5:
                T.atomic_add(Y[0], 1.0)
            if abort:
                T.import_source('extern "C" void _exit(int);')
                T.call_extern("handle", "_exit", 7)

    return main


def test_a_candidate_that_crashes_or_never_ends_does_not_end_the_search(timed, monkeypatch):
    monkeypatch.setattr(search, "Rehearsal", lambda _, gpu: Rehearsal(4, gpu))  # Builds keep their long timeout.
    configs = [{"tile": 64, "abort": True}, {"tile": 64, "spin": True}, *TILES]
    assert [may_crash(wild(**config).program) for config in configs] == [True, True, False, False, False]
    assert may_crash(wild(reach=1).program)
    result = tuner(configs, wild, ref_prog=lambda x: 2 * x).run()
    assert result.config == {"tile": 16} and timed == [8, 16, 32]
    [(_, crashed), (_, overran)] = result.skipped
    assert "ended its process with status 7" in crashed and "more than 4 s" in overran


def doubling(out_idx, dtype):
    @tw.jit(out_idx=out_idx, target="cpu")
    def double(n, tile=64):
        @T.prim_func
        def main(A: T.Tensor((n,), dtype), B: T.Tensor((n,), dtype)):
            with T.Kernel(n // tile, threads=32) as block:
                for i in T.Parallel(tile):
                    B[block * tile + i] = A[block * tile + i] * 2

        return main

    return double


@pytest.mark.parametrize("out_idx, dtype", [([-1], "float32"), (None, "float32"), ([-1], "int32")])
def test_a_candidate_that_misses_a_short_tail_is_rejected(out_idx, dtype):
    tuned = tw.autotune(configs=[{"tile": 1000}], ref_prog=lambda a, *_: a * 2, warmup=1, rep=1)
    with pytest.raises(tw.TilewrightError, match=r"not written|far from"):
        tuned(doubling(out_idx, dtype))(4032)


def test_candidates_that_miss_a_tail_cannot_outvote_one_that_does_not():
    tuned = tw.autotune(configs=[{"tile": tile} for tile in (1000, 500, 64)], warmup=1, rep=1)
    assert tuned(doubling([-1], "float32"))(4032).config == {"tile": 64}
