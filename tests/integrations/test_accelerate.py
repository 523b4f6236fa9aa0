"""`tw.accelerate` never breaks a call that worked."""

import copy
import pickle
import warnings

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.graph.engine import engine as engine_module
from tilewright.integrations.accelerate import drop_in

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4)])

    def forward(self, x):
        y = self.layers[0](x)
        return self.layers[1](y[y[:, 0] > 0]) if x.sum() > 0 else y


def twins(module):
    return tw.accelerate(copy.deepcopy(module.to(DEVICE))), module


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


@torch.no_grad()
def test_data_dependent_code_is_compiled_in_parts_with_one_warning():
    (fast, plain), x = twins(Gate()), randn(9, 4)
    with pytest.warns(UserWarning, match=r"Gate runs in PyTorch.*tensor's values.*test_accelerate.py:\d+") as caught:
        for sign in (1, -1, 1):
            assert_close(fast(sign * x), plain(sign * x))
    assert len(caught) == 1 and [len(each.report().kernels) for each in tw.engines(fast)] == [1, 1]
    assert not any("forward" in vars(each) for each in copy.deepcopy(fast).layers)
    del fast.forward
    assert_close(fast(x.abs()), plain(x.abs()))
    assert not any("forward" in vars(each) for each in fast.modules())


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_shapes_that_never_recur_are_not_all_traced(monkeypatch):
    traces, capture = [], engine_module.capture
    monkeypatch.setattr(engine_module, "capture", lambda owner, *args: traces.append(owner) or capture(owner, *args))
    monkeypatch.setattr(drop_in, "FREE_PLANS", 2)
    gate = Gate()
    gate.layers[0][0].register_forward_hook(lambda module, args, out: out[range(len(out))])  # It pins the rows.
    fast, plain = twins(gate)
    for rows in range(200, 212):
        x = -randn(rows, 4).abs()
        assert_close(fast(x), plain(x))
    assert traces.count(fast) < 6 and traces.count(fast.layers[0]) == 2


@torch.no_grad()
def test_a_hook_that_collects_features_gets_them_all():
    (fast, plain), features, batches = twins(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), [], randn(3, 2, 4)
    fast[0].register_forward_hook(lambda module, args, out: features.append(out))
    with pytest.warns(UserWarning, match="`features`"):
        assert_close([fast(x) for x in batches], [plain(x) for x in batches])
    assert_close(features, [plain[0](x) for x in batches])
    assert tw.engines(fast)


@torch.no_grad()
def test_results_share_memory_as_they_do_in_pytorch():
    class Views(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(2, 3))

        def forward(self, x):
            y = x * 2
            return x, x[1:], y.T, y[0], self.table[1]

    found = []
    for module in twins(Views()):
        x = torch.ones(2, 3, device=DEVICE)
        results = module(x)
        assert results[0] is x
        for each in results:
            each += 1
        found.append((results, module.table))
    assert_close(*found)


def gradient_of_parameters(module, x):
    return torch.autograd.grad(module(x).square().sum(), list(module.parameters()))


def forward_mode(module, x):
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(module(torch.autograd.forward_ad.make_dual(x, x))).tangent


def count_flops(module, x):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module(x)
    return counter.get_total_flops()


USES = {
    "input": lambda module, x: torch.autograd.functional.hessian(lambda y: module.requires_grad_(False)(y).sum(), x),
    "forward mode": forward_mode,
    "torch.func": lambda module, x: torch.func.jacrev(module)(x),
    "vmap": lambda module, x: torch.vmap(module)(x),
    "flops": count_flops,
    "sparse": lambda module, x: module(x.to_sparse()),
}


@pytest.mark.parametrize("use", USES)
def test_derivatives_and_transforms_are_pytorchs(use):
    (fast, plain), x = twins(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), randn(2, 4)
    with pytest.warns(UserWarning, match="runs in PyTorch") as caught:
        assert_close(USES[use](fast, x), USES[use](plain, x))
    assert sum("runs in PyTorch" in str(each.message) for each in caught) == 1


def test_a_frozen_module_gives_gradients_once_it_thaws():
    (fast, plain), x = twins(nn.Linear(4, 4).requires_grad_(False)), randn(2, 4)
    with warnings.catch_warnings(action="error"):
        assert_close(fast(x), plain(x))
        with torch.no_grad():
            fast.requires_grad_()(x)
            with torch.enable_grad():
                assert_close(*(gradient_of_parameters(each.requires_grad_(), x) for each in (fast, plain)))


@torch.no_grad()
def test_a_wrong_call_raises_pytorchs_error_and_changes_nothing():
    module = tw.accelerate(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4)), target="cpu")
    with warnings.catch_warnings(action="error"):
        with pytest.raises(IndexError):
            module(torch.tensor([5]))
        with pytest.raises(TypeError):
            module()
        with pytest.raises(RuntimeError):
            tw.accelerate(nn.Sequential(nn.Linear(4, 4)), target="cpu")(torch.ones(3))
        module(torch.tensor([4]))
    assert len(tw.engines(module)) == 1


@torch.no_grad()
@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x._replicate_for_data_parallel()],
    ids=["shallow", "deep", "pickle", "replica"],
)
def test_a_copy_follows_its_own_attributes(duplicate):
    module, x = tw.accelerate(nn.LeakyReLU(0.1)), randn(5)
    other = duplicate(module)
    other.negative_slope = 0.5
    assert_close((other(x), other.forward(x), module(x)), [nn.LeakyReLU(slope)(x) for slope in (0.5, 0.5, 0.1)])


@torch.no_grad()
def test_a_method_that_is_replaced_on_the_class_takes_effect():
    class Doubling(nn.Module):
        def forward(self, x):
            return x * 2

    module, x = tw.accelerate(Doubling()), randn(5)
    assert_close(module(x), x * 2)
    Doubling.forward = lambda self, x: x * 3
    assert_close(module(x), x * 3)


@torch.no_grad()
def test_a_crash_of_the_compiler_leaves_the_call_to_pytorch(monkeypatch):
    monkeypatch.setattr(engine_module, "make_plan", lambda *_: 1 / 0)
    (fast, plain), x = twins(nn.Linear(4, 4)), randn(2, 4)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert_close(fast(x), plain(x))


@torch.no_grad()
@pytest.mark.parametrize("door", [tw.accelerate, lambda model: tw.compile_model(model, (randn(2, 8),))])
def test_disabling_a_merged_adapter_unmerges_it_once(door):
    base, x = nn.Sequential(nn.Linear(8, 8)).to(DEVICE), randn(2, 8)
    config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    adapted, run = model(x), door(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs in PyTorch")
        model.merge_adapter()
        with model.disable_adapter():
            assert_close([run(x) for _ in range(3)], [base(x)] * 3)
        assert_close((run(x), model.get_base_model()[0].weight), (adapted, base[0].weight))


@torch.no_grad()
def test_switching_between_two_adapters_reuses_their_plans():
    configs = [peft.LoraConfig(target_modules=["0"], r=rank, init_lora_weights=False) for rank in (2, 3)]
    plain, x = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), configs[0], "a"), randn(2, 8)
    plain.add_adapter("b", configs[1])
    fast, plain = twins(plain.eval())
    for name in "ababab":
        fast.set_adapter(name), plain.set_adapter(name)
        assert_close(fast(x), plain(x))
    assert [len(each._entries) for each in tw.engines(fast)] == [2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_sentence_transformers_run_on_our_kernels():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE)
    ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=DEVICE)
    for model, run in (
        (encoder, lambda: encoder.encode(["a tile", "a warp"])),
        (ranker, lambda: ranker.predict([("a", "b")])),
    ):
        expected = run()
        tw.accelerate(model)
        assert_close([run(), run()], [expected] * 2, rtol=1e-3, atol=1e-3)
        assert sum(len(each.report().kernels) for each in tw.engines(model)) > 30
