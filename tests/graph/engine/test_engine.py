"""How an engine is called, how it follows its module, and what it refuses."""

import copy
import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, make_dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tilewright as tw
from tests.graph.helpers import Function, check, reference
from tilewright.graph.codegen.plan import Plan
from tilewright.kernels.gemm import dense

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def matches(engine, module, *args):
    for _ in range(3):  # On a GPU the first call launches, the second records a graph, and the third replays it.
        check(engine(*args), reference(module, args))


def mlp():
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(16, 16), nn.Tanh()))).to(DEVICE).eval()


@dataclass
class Result:
    total: torch.Tensor
    parts: dict
    label: str


class Nested(nn.Module):
    def forward(self, x, extras, *, gain=1.0, skip=None):
        total = (x + extras["pair"][0] - extras["pair"][1]) * gain
        return Result(total, {"same": total, "given": x, "nothing": skip}, "done")


def test_nested_arguments_and_results():
    x, a, b = randn(5), randn(5), randn(5)
    engine = tw.compile_model(Nested(), (x, {"pair": [x, x]}), {"gain": 2.0})
    for gain in (2.0, -3.0):
        found = engine(extras={"pair": [a, b]}, x=x, gain=gain)
        check(found.total, (x + a - b) * gain)
        assert found.parts["same"] is found.total and (found.parts["nothing"], found.label) == (None, "done")
        assert torch.equal(found.parts["given"], x) and found.parts["given"].data_ptr() != x.data_ptr()


def test_keywords_keep_their_order_and_numpys_numbers_are_plain():
    class Joined(nn.Module):
        def forward(self, gain, shape, **parts):
            return torch.cat(list(parts.values())).view(shape) * gain

    module, a, b = tw.accelerate(Joined()), randn(2), randn(2)
    for parts in ({"z": a, "y": b}, {"y": b, "z": a}):
        check(module(np.int64(3), torch.Size([4]), **parts), 3 * torch.cat(list(parts.values())))


def test_what_a_module_does_to_its_lists_and_dicts_reaches_the_caller():
    def model(x, history, notes):
        history[:] = [history[-1], x + history[0]]
        notes["last"] = notes.pop("first", "gone")
        return x * 2

    module, x, newer, notes = tw.accelerate(Function(model)), randn(5), randn(5), {"first": 1}
    history = [x, newer]
    check(module(x, history, notes), x * 2)
    assert history[0] is newer and torch.equal(history[1], x + x) and notes == {"last": 1}
    module(x, history, notes)
    assert torch.equal(history[1], x + newer) and notes == {"last": "gone"}


def test_weights_are_live():
    module, x = mlp(), randn(3, 16)
    engine = tw.compile_model(module, (x,))
    matches(engine, module, x)
    module[0].weight.data.mul_(2)
    matches(engine, module, x)
    module[2].weight.data = randn(16, 16) / 4
    matches(engine, module, x)
    module[4].bias = nn.Parameter(randn(16))
    matches(engine, module, x)
    module[7] = nn.Identity()
    matches(engine, module, x)
    assert engine.report().derived == ()


def test_a_rearranged_weight_follows_every_change():
    module, x = nn.Conv2d(4, 6, 3).to(DEVICE), randn(2, 4, 7, 7)
    engine = tw.compile_model(module, (x,))
    assert engine.report().derived == ("weight",)
    module.load_state_dict(nn.Conv2d(4, 6, 3).state_dict())
    matches(engine, module, x)
    module.weight.data.neg_()
    matches(engine, module, x)


def test_a_changed_attribute_takes_effect():
    class Adapter(nn.Module):
        def __init__(self):
            super().__init__()
            self.scaling = {"default": 1.0}

        def forward(self, x):
            return x * self.scaling["default"]

    module, x = Adapter(), randn(5)
    engine = tw.compile_model(module, (x,))
    module.scaling["default"] = 0.3
    matches(engine, module, x)


@pytest.mark.parametrize("kind", [SimpleNamespace, make_dataclass("Config", ["inner"])], ids=["namespace", "dataclass"])
def test_a_change_inside_a_modules_settings_takes_effect(kind):
    class Configured(nn.Module):
        def __init__(self):
            super().__init__()
            self.config = kind(inner=kind(inner={"gains": [1.0]}))

        def forward(self, x):
            return x * self.config.inner.inner["gains"][0]

    module, x = Configured(), randn(5)
    engine = tw.compile_model(module, (x,))
    module.config.inner.inner["gains"][0] = 0.3
    check(engine(x), x * 0.3)


def test_a_callables_attributes_take_effect_but_its_caches_cost_nothing():
    class Processor:
        def __init__(self):
            self.gain, self.seen = 1.0, {}

        def __call__(self, x):
            return x * self.gain

    module, x = Function(Processor()), randn(5)
    engine = tw.compile_model(module, (x,))
    module.function.gain = 0.3
    check(engine(x), x * 0.3)
    entries = list(engine._entries)
    module.function.seen["word"] = 1
    engine(x)
    assert list(engine._entries) == entries


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 50, 4))
        self.register_buffer("length", torch.zeros(1, dtype=torch.long))

    def forward(self, key, log):
        before = self.keys.sum(1)
        self.keys.index_copy_(1, self.length, key)
        self.length += 1
        log[1:, 0] += 1
        return before + self.keys.amax(1)


def test_buffers_and_views_are_updated_once_a_call():
    module, log = Cache().to(DEVICE), torch.zeros(3, 2, device=DEVICE)
    twin, twin_log = copy.deepcopy(module), log.clone()
    engine = tw.compile_model(module, (randn(2, 1, 4), log), tune=True)
    for _ in range(4):
        key = randn(2, 1, 4)
        check(engine(key, log), twin(key, twin_log))
    assert torch.equal(module.keys, twin.keys) and module.length.item() == 4 and torch.equal(log, twin_log)


def test_a_cache_is_written_in_place():
    def model(cache, position, key):
        return cache.index_copy_(0, position, key)[0] * 2

    args = torch.zeros(1000, 64, device=DEVICE), torch.tensor([7], device=DEVICE), randn(1, 64)
    engine = tw.compile_model(Function(model), args)
    engine(*args)
    assert [each.name for each in engine.report().kernels if each.name != "assertions"] == ["pointwise"] * 2
    assert engine.report().arena_bytes == 0
    assert torch.equal(args[0][7], args[2][0])
    with pytest.raises(tw.TilewrightError, match="overlaps"):
        engine(args[0], args[1], args[0][:1])


@torch.library.custom_op("graph_tests::swap", mutates_args=["state"])
def swap(state: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    old = state.clone()
    state.copy_(x)
    return old


swap.register_fake(lambda state, x: torch.empty_like(x))


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_custom_operator_may_write_one_tensor_and_return_another():
    state, x = randn(5), randn(5)
    before = state.clone()
    assert torch.equal(tw.compile_model(Function(swap), (state, x))(state, x), before) and torch.equal(state, x)


def test_new_sizes_reuse_the_kernels():
    module, batch = mlp(), Dim("batch", max=500)
    engine = tw.compile_model(module, (randn(200, 16),), dynamic_shapes={"input": {0: 2 * batch}})
    kernels = {call.kernel for call in engine.report().kernels}
    matches(engine, module, randn(210, 16))
    assert {call.kernel for call in engine.report().kernels} == kernels
    with pytest.raises(tw.TilewrightError, match="no whole `batch`"):
        engine(randn(211, 16))


def test_an_unknown_operator_falls_back_with_one_warning():
    module, x = Function(lambda x: (x * 2).logcumsumexp(1).tanh().logcumsumexp(0) + 1), randn(4, 9)
    with pytest.warns(UserWarning, match="aten.logcumsumexp") as caught:
        engine = tw.compile_model(module, (x,))
    assert len(caught) == 1 and engine.report().fallbacks == ("aten.logcumsumexp", "aten.logcumsumexp")
    with warnings.catch_warnings(action="error"):
        matches(engine, module, x)


def test_attention_dropout_follows_the_generator():
    q = randn(1, 2, 40, 8)
    engine = tw.compile_model(Function(lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)), (q,))
    results = [(torch.manual_seed(seed), engine(q))[1] for seed in (1, 1, 2)]
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    assert not engine.report().fallbacks


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "depends on a tensor's values"),
        (lambda x: x[x > 0], "depends on a tensor's values"),
        (lambda x: x.sum().item(), "depends on a tensor's values"),
        (lambda x: F.batch_norm(x, x.new_zeros(16), x.new_ones(16), training=True), "eval"),
    ],
    ids=["branch", "data-dependent-shape", "number", "training"],
)
def test_a_model_that_cannot_be_compiled_is_left_as_it_was(function, message):
    module, x = nn.Sequential(mlp(), Function(function)), randn(3, 16)
    parameters, wanted = list(module.parameters()), module(x)
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile_model(module, (x,))
    assert all(a is b for a, b in zip(parameters, module.parameters(), strict=True))
    torch.testing.assert_close(module(x), wanted, rtol=0, atol=0)


def test_bad_calls_are_refused():
    module, x = mlp(), randn(3, 16)
    engine = tw.compile_model(module, (x,))
    calls = {
        "requires gradients": lambda: engine(x.clone().requires_grad_()),
        r"shape \(4, 16\)": lambda: engine(randn(4, 16)),
        "dtype torch.float16": lambda: engine(x.half()),
        "do not fit": lambda: engine(x, x),
        "compiled for the tensors": lambda: engine(3),
        "meta": lambda: engine(x.to("meta")),
        "tuple of example arguments": lambda: tw.compile_model(module, x),
        "torch.nn.Module": lambda: tw.compile_model(torch.sin, (x,)),
        "unknown target": lambda: tw.compile_model(module, (x,), target="tpu"),
        "mirror": lambda: tw.compile_model(module, (x,), dynamic_shapes={"y": {0: Dim.AUTO}}),
        "range": lambda: tw.compile_model(module, (x,), dynamic_shapes=({0: Dim("n", min=5)},)),
    }
    for message, call in calls.items():
        with pytest.raises(tw.TilewrightError, match=message):
            call()
    matches(engine, module, x)


def test_an_index_out_of_range_is_an_error_on_the_cpu():
    engine = tw.compile_model(nn.Embedding(10, 4), (torch.tensor([1, 2]),))
    with pytest.raises(tw.TilewrightError, match="index 10 is out of range"):
        engine(torch.tensor([1, 10]))


def test_threads_share_an_engine():
    module = mlp()
    engine = tw.compile_model(module, (randn(200, 16),), dynamic_shapes=({0: Dim.DYNAMIC},))
    inputs = [randn(200 + k % 3, 16) for k in range(48)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(engine, inputs))
    for x, found in zip(inputs, results, strict=True):
        check(found, reference(module, (x,)))


def test_inference_mode_comes_and_goes():
    module, x = mlp(), randn(3, 16)
    with torch.inference_mode():
        engine = tw.compile_model(module, (x.clone(),))
        found = [engine(x.clone()) for _ in range(3)]
    assert torch.equal(engine(x), found[-1])


def test_constants_are_set_up_after_a_call_that_ran_out_of_memory(monkeypatch):
    def out_of_memory(plan):
        assert plan.kept
        for each in plan.kept.values():
            each.zero_()
        raise torch.OutOfMemoryError("CUDA out of memory")

    module, x = Function(lambda x: x + torch.arange(8.0, device=x.device).cumsum(0)), randn(3, 8)
    engine = tw.compile_model(module, (x,))
    engine.refresh()
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "set_up", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            engine(x)
    matches(engine, module, x)


def test_constants_are_set_up_after_a_call_that_only_recorded_their_setup(monkeypatch):
    def recorded(plan):
        for each in plan.kept.values():
            each.zero_()
        return False

    module, x = Function(lambda x: x + torch.arange(8.0, device=x.device).cumsum(0)), randn(3, 8)
    engine = tw.compile_model(module, (x,))
    engine.refresh()
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "set_up", recorded)
        assert torch.equal(engine(x), x)
    matches(engine, module, x)


def test_a_forward_that_leaves_deterministic_algorithms_on_is_refused():
    module = Function(lambda x: torch.use_deterministic_algorithms(True) or x + 1)
    with pytest.raises(tw.TilewrightError, match="deterministic"):
        tw.compile_model(module, (randn(3),))
    assert not torch.are_deterministic_algorithms_enabled()


def test_tuning_skips_a_candidate_that_fails(monkeypatch):
    def schedules(*args):
        best = chosen(*args)[0]
        return [replace(best, tile_m=4096, tile_k=4096), best, replace(best, stages=2)]

    chosen, target = dense.gemm_schedules, "cuda" if DEVICE == "cuda" else "sim"
    monkeypatch.setattr(dense, "gemm_schedules", schedules)
    module, x = nn.Linear(32, 16).half().to(DEVICE), randn(40, 32).half()
    check(tw.compile_model(module, (x,), target=target, tune=True)(x), reference(module, (x,)), torch.float16)


@torch.no_grad()
def test_accelerate_keeps_the_module_and_takes_any_shape():
    module = mlp()
    plain, signature = copy.deepcopy(module), inspect.signature(module.forward)
    assert tw.accelerate(module) is module and tw.engines(module) == []
    assert inspect.signature(module.forward) == signature and module.state_dict().keys() == plain.state_dict().keys()
    for shape in [(200, 16), (2, 105, 16)]:
        matches(module, plain, randn(*shape))
    [engine] = tw.engines(module)
    assert len(engine.report().kernels) == 4
    twin, x = copy.deepcopy(module), randn(200, 16)
    twin[0].weight.data.zero_()
    assert not torch.equal(twin(x), module(x))
    matches(tw.compile_model(nn.Sequential(module), (x,)), plain, x)
    check(module.half()(x.half()), reference(plain, (x,)), torch.float16)
