"""Training loops, through both doors. The right answer is a twin of the module that PyTorch runs."""

import copy
import gc
import math
import warnings
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewright as tw
import tilewright.language as T
from tests.graph.helpers import Function, check, randomised
from tests.integrations.ranks import assert_ranks_pass
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.engine import engine
from tilewright.graph.passes import column_sums
from tilewright.graph.training import sums
from tilewright.graph.training.gelu import fold_gelus
from tilewright.integrations.dynamo import backend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
slow = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def twins(module):
    return tw.accelerate(copy.deepcopy(module.to(DEVICE))), module


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def gradients(module):
    return [each.grad for each in module.parameters()]


def agree(module, step, **tolerance):
    """`step` gives the same results and leaves the same gradients and buffers. Returns the accelerated module."""
    fast, plain = twins(module)
    found = []
    for each in (fast, plain):
        torch.manual_seed(1)
        found.append((step(each), gradients(each), list(each.buffers())))
    assert_close(*found, **tolerance)
    assert all(each.report().kernels for each in tw.engines(fast)) and len(tw.engines(fast)) >= 2
    return fast


def saved_by(module, *inputs):
    """The shapes of what a forward saves, but for its own inputs."""
    given, result = {each.data_ptr() for each in (*inputs, *module.parameters())}, module(*inputs)
    return sorted(tuple(each.shape) for each in result.grad_fn.saved_tensors if each.data_ptr() not in given)


def test_saved_activations_belong_to_autograd():
    def step(module):
        module(randn(5, 8).requires_grad_()).sum().backward()
        first, second = module(randn(5, 8)), module(x := randn(5, 8).requires_grad_())
        second.sum().backward(retain_graph=True)
        (first * second).sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()
        return first, second, x.grad

    agree(mlp(), step)


def test_torch_compile_follows_an_optimiser():
    plain = mlp().to(DEVICE)
    module, x = copy.deepcopy(plain), randn(5, 8)
    for function, owner in ((torch.compile(module, backend=backend), module), (plain, plain)):
        optimiser = torch.optim.SGD(owner.parameters(), 0.1)
        for _ in range(6):
            optimiser.zero_grad()
            function(x).square().mean().backward()
            optimiser.step()
    assert_close(list(module.parameters()), list(plain.parameters()))


def test_an_activation_is_computed_again_and_saved_tensors_are_freed():
    module, x = tw.accelerate(mlp().to(DEVICE)), randn(5, 8)
    assert saved_by(module, x) == [(5, 16)]
    loss = module(x)
    storage = weakref.ref(next(each for each in loss.grad_fn.saved_tensors if each.shape == (5, 16)).untyped_storage())
    loss.sum().backward()
    assert storage() is None
    assert [x.name for x in tw.engines(module)[-1].report().kernels if "gelu_backward" in x.operators] == ["gemm"]


def test_constants_are_set_up_after_a_step_that_only_recorded_their_setup(monkeypatch):
    def recorded(plan):
        for each in plan.kept.values():
            each.zero_()
        return False

    fast, plain = twins(Function(lambda x: x + torch.arange(8.0, device=x.device).cumsum(0)))
    x = randn(3, 8).requires_grad_()
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "set_up", recorded)
        assert torch.equal(fast(x), x)
    assert_close(fast(x), plain(x))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.left(hidden), self.right(hidden)


def test_a_result_that_the_loss_ignores_costs_nothing_and_gives_no_gradient():
    fast = agree(TwoHeads(), lambda module: module(randn(5, 8))[0].sum().backward())
    assert fast.right.weight.grad is None
    assert sum(call.name == "gemm" for call in tw.engines(fast)[-1].report().kernels) <= 3


def test_a_second_derivative_runs_in_pytorch():
    def step(module):
        x = randn(5, 8).requires_grad_()
        [slope] = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad

    with pytest.warns(UserWarning, match="second derivative"):
        agree(mlp(), step)


@slow
def test_a_second_derivative_moves_running_statistics_once():
    def step(module):
        x = randn(5, 8).requires_grad_()
        torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum().backward()

    with pytest.warns(UserWarning, match="second derivative"):
        agree(nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()), step, rtol=1e-4, atol=1e-4)


class Forces(nn.Linear):
    def forward(self, x):
        energy = F.linear(x, self.weight, self.bias).tanh().square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


@slow
def test_a_forward_may_itself_differentiate():
    def step(module):
        for _ in range(2):
            module(randn(5, 8).requires_grad_()).square().sum().backward()

    with pytest.warns(UserWarning, match="second derivative"):
        agree(Forces(8, 8), step)


class ShowsHidden(TwoHeads):
    def forward(self, x):
        return self.left(hidden := self.body(x).tanh()), hidden


@slow
@pytest.mark.parametrize("is_in_loss", [False, True])
def test_a_result_that_leads_to_another_retains_its_whole_gradient(is_in_loss):
    def step(module):
        result, hidden = module(randn(2, 5, 8))
        hidden.retain_grad()
        (result.square().sum() + (hidden.sum() if is_in_loss else 0)).backward()
        return hidden.grad

    with pytest.warns(UserWarning, match="intermediate result"):
        agree(ShowsHidden(), step)


@slow
def test_a_retained_gradient_that_is_whole_needs_no_pytorch():
    def step(module):
        (hidden := module(randn(5, 8))[1]).retain_grad()
        hidden.square().sum().backward()
        return hidden.grad

    agree(ShowsHidden(), step)


@slow
def test_a_second_derivative_through_a_random_draw_fails_once():
    module, x = tw.accelerate(Function(lambda x: (x * torch.rand_like(x)).sin())), randn(5).requires_grad_()
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(tw.TilewrightError, match="draws random numbers"):
            torch.autograd.grad(module(x).sum(), x, create_graph=True)
        assert torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].requires_grad


class Block(nn.Module):
    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.embedding, self.norm, self.mlp = nn.Embedding(11, 8, padding_idx=3), nn.LayerNorm(8), mlp()
        self.is_checkpointed = is_checkpointed

    def branch(self, x):
        return self.mlp(self.norm(x))

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = x + (checkpoint(self.branch, x, use_reentrant=False) if self.is_checkpointed else self.branch(x))
        return F.cross_entropy(F.linear(x, self.embedding.weight).flatten(0, 1), tokens.flatten(), ignore_index=5)


def tokens(*shape):
    return torch.randint(11, shape, device=DEVICE)


@slow
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_tied_weights_at_varying_shapes(is_checkpointed):
    def step(module):
        for shape in ((3, 5), (4, 7), (2, 9), (6, 6)):
            module(tokens(*shape)).backward()

    fast = agree(Block(is_checkpointed), step)
    assert len(tw.engines(fast)) == 4
    assert any(shape[-1:] == (16,) for shape in saved_by(fast, tokens(3, 5))) != is_checkpointed


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_module(reentrant):
    agree(mlp(), lambda m: checkpoint(m, randn(5, 8).requires_grad_(), use_reentrant=reentrant).sum().backward())


@slow
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_keeps_its_running_statistics(memory_format):
    def step(module):
        for size in (9, 9, 12):
            module(randn(4, 3, size, size).contiguous(memory_format=memory_format)).square().mean().backward()

    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 4, 1)
    agree(nn.Sequential(*layers).to(memory_format=memory_format), step, rtol=1e-4, atol=1e-5)


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_gradient_scaler_skips_the_steps_that_overflow(dtype):
    def step(module):
        scaler, optimiser = (
            torch.amp.GradScaler(DEVICE, 2.0**19, 2, 2.0**-12),
            torch.optim.SGD(module.parameters(), 0.01),
        )
        for _ in range(8):
            optimiser.zero_grad()
            with torch.autocast(DEVICE, dtype):
                result = module(randn(5, 8))
            scaler.scale(result.float().sum() / 5).backward()
            scaler.step(optimiser)
            scaler.update()
        return result, scaler.get_scale(), list(module.parameters())

    agree(mlp(), step, rtol=3e-2, atol=3e-2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.1, 0.1)


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.last = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.frozen(Reversed.apply(self.first(x)))
        hidden.register_hook(lambda gradient: gradient * 3)
        with torch.no_grad():
            scale = hidden.abs().amax()
        return self.last(hidden / scale)


@slow
def test_custom_functions_hooks_and_frozen_layers():
    def step(module):
        seen = []
        module.last.weight.register_hook(lambda gradient: gradient + 1)
        module.first.register_full_backward_hook(lambda _, __, given: seen.append(given[0]))
        module(randn(5, 8).requires_grad_()).sum().backward()
        return seen

    agree(Hooked(), step)


def test_a_hook_that_is_added_after_the_first_step_is_obeyed():
    def step(module):
        module(randn(5, 8)).sum().backward()
        module[0].register_forward_hook(lambda _, __, result: result * 3)
        module(randn(5, 8)).sum().backward()

    agree(mlp(), step)
    module, x = TwoHeads().to(DEVICE), randn(5, 8)
    compiled = torch.compile(module, backend=backend)
    for _ in range(2):
        assert_close(compiled(x), module(x))
        module.left.register_forward_pre_hook(lambda _, given: given[0] + 1)


@slow
def test_a_global_hook_and_a_patched_class_are_obeyed_after_the_first_step(monkeypatch):
    def step(module):
        results = [module(x)]
        for hook in (lambda *given: given[-1] * 0.5, lambda *given: given[-1] + 1):
            with nn.modules.module.register_module_forward_hook(hook):
                results.append(module(x))
        with monkeypatch.context() as patch:
            patch.setattr(nn.GELU, "forward", lambda _, x: x.sin())
            return *results, module(x)

    x = randn(5, 8)
    assert_close(*map(step, twins(mlp())))


@slow
def test_a_module_that_dynamo_cannot_trace_says_so():
    module = tw.accelerate(nn.LSTM(4, 8).to(DEVICE))
    with pytest.warns(UserWarning, match="found no graph"):
        module(randn(3, 2, 4))[0].sum().backward()
    assert all(each is not None for each in gradients(module))


@slow
def test_weight_norm_along_either_end():
    normed = nn.utils.parametrizations.weight_norm
    module = nn.Sequential(normed(nn.Conv1d(4, 6, 3), dim=2), normed(nn.Linear(6, 5)))
    agree(module, lambda m: m(randn(2, 4, 8)).sin().sum().backward(), rtol=1e-4, atol=1e-5)


@tw.jit
def product(a, b):
    n = T.dynamic("n")
    a: T.Tensor((n,), T.float32)
    b: T.Tensor((n,), T.float32)
    c = T.empty((n,), T.float32)
    with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
        for i in T.Parallel(128):
            c[block * 128 + i] = a[block * 128 + i] * b[block * 128 + i]
    return c


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return product(x, x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * product(gradient.contiguous(), *ctx.saved_tensors)


@slow
def test_a_tile_kernel_with_its_own_backward():
    module, x = tw.accelerate(Function(lambda x: Square.apply(x.sin()).cos())), randn(200).requires_grad_()
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (module(x), x.sin().square().cos())))
    assert len(tw.engines(module)) == 2


def aliasing(x, y):
    doubled = x * 2
    doubled[1].add_(y[0])
    y.add_(x.detach())
    return doubled, doubled[1:, ::2], x.t(), doubled.detach()[0]


@slow
def test_results_share_memory_and_inputs_are_updated_as_in_pytorch():
    found = []
    for function in (torch.compile(aliasing, backend=backend), aliasing):
        torch.manual_seed(1)
        x, y = randn(3, 4).requires_grad_(), randn(3, 4).requires_grad_()
        results = function(x, updated := y.clone())
        results[1].mul_(3)
        sum(each.square().sum() for each in (*results, updated)).backward()
        found.append((results, updated, x.grad, y.grad))
    assert_close(*found)


@slow
def test_a_forward_that_checks_a_factorisation_says_why_it_runs_in_pytorch():
    fast, plain = twins(Function(lambda x: torch.linalg.inv(x.sin())))
    x = randn(3, 3).requires_grad_()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_close(fast(x), plain(x))
    assert not [each for each in caught if "bug" in str(each.message)]


class Queued(nn.Module):
    """To read `head` breaks the graph, and what follows needs no gradient."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(8))
        self.queue, self.head = nn.Buffer(torch.randn(4, 8)), nn.Buffer(torch.tensor(0))

    def forward(self, x):
        scores = (keys := x * self.gain) * self.queue.clone()
        with torch.no_grad():
            self.queue[int(self.head)] = keys[0]
            self.head += 1
        return scores


def test_a_graph_that_needs_no_gradient_still_updates_buffers():
    (fast, plain), x = twins(Queued()), randn(4, 8)
    assert_close((fast(x), fast.state_dict()), (plain(x), plain.state_dict()))


class Decaying(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(8)), nn.Buffer(torch.rand(8))

    def forward(self, x):
        result = (x * self.weight + self.gain).sin() * self.gain.clone()
        self.gain.mul_(0.5)
        return result


@slow
def test_nothing_is_computed_again_from_a_buffer_that_the_forward_updates():
    agree(Decaying(), lambda module: (module(randn(5, 8)) * module(randn(5, 8))).sum().backward())


@slow
def test_gradients_repeat_bit_for_bit_if_asked():
    module, given = tw.accelerate(Block().to(DEVICE)), tokens(30, 50)
    torch.use_deterministic_algorithms(True)
    try:
        found = [torch.autograd.grad(module(given), list(module.parameters())) for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(found[1:], found[:-1], rtol=0, atol=0)


@slow
def test_a_module_that_has_trained_is_copied_and_freed():
    module = tw.accelerate(mlp().to(DEVICE))
    module(randn(5, 8)).sum().backward()
    twin, weight = copy.deepcopy(module), weakref.ref(module[0].weight)
    del module
    gc.collect()
    assert weight() is None
    twin(randn(5, 8)).sum().backward()
    assert len(tw.engines(twin)) == 2


class Adapted(nn.Module):
    """Two layers read one input, and the first has a LoRA."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(72, 136), nn.Linear(72, 136, bias=False)
        self.down, self.up = nn.Linear(72, 8, bias=False), nn.Linear(8, 136, bias=False)

    def forward(self, x):
        return F.silu(self.first(x) + self.up(self.down(x)) * 1.5) * self.second(x)


@slow
def test_a_sum_of_gemms_is_one_launch(target, device, monkeypatch):
    monkeypatch.setattr(sums, "FEWEST_ELEMENTS", 0)
    plain, x = Adapted().bfloat16().double(), torch.randn(2, 35, 72).bfloat16().double().requires_grad_()
    fast, given = tw.accelerate(copy.deepcopy(plain).to(device, torch.bfloat16), target=target), x.to(device).bfloat16()
    pairs = ((fast, given), (plain, x))
    found = [torch.autograd.grad(each(y).square().sum(), [y, *each.parameters()]) for each, y in pairs]
    for got, want in zip(*found, strict=True):
        check(got, want, torch.bfloat16)
    forward, backward = (sum(call.name == "gemm" for call in each.report().kernels) for each in tw.engines(fast))
    assert forward <= 3 and backward <= 6
    calls = (call for each in tw.engines(fast) for call in each.report().kernels if call.name == "gemm")
    assert not any("not loaded by TMA" in str(call.kernel.report()) for call in calls)


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.AdamW, foreach=True),
        pytest.param(partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1, foreach=True), marks=slow),
        pytest.param(torch.optim.RMSprop, marks=slow),
    ],
    ids=["AdamW", "SGD", "RMSprop"],
)
def test_a_compiled_optimiser_step_is_a_few_launches(make, monkeypatch):
    plans, make_plan = [], engine.make_plan
    monkeypatch.setattr(engine, "make_plan", lambda *args: plans.append(make_plan(*args)) or plans[-1])
    found = []
    for wrap in (partial(torch.compile, backend=backend), lambda step: step):
        torch.manual_seed(0)
        weights = [nn.Parameter(randn(*shape)) for shape in [(3, 700), (5,), (1,)] * 2]
        optimiser = make(weights, lr=0.1)
        step = wrap(lambda optimiser=optimiser: optimiser.step())
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        found.append(weights)
    assert_close(*found, rtol=1e-4, atol=1e-5)
    assert len(plans[-1].launches) <= 5


@slow
def test_ddp_and_fsdp_over_two_ranks():
    assert_ranks_pass(Path(__file__).parent / "training_ranks.py")


@slow
@pytest.mark.parametrize("count", [1, 64, 333])
def test_an_embeddings_gradient_sums_long_runs_of_one_token(count, target, device):
    plain = nn.Embedding(9, 40, padding_idx=2).double()
    fast = tw.accelerate(copy.deepcopy(plain).to(device, torch.float32), target=target)
    given, slope = (torch.rand(count) ** 4 * 8).long().flip(0), torch.randn(count, 40)
    fast(given.to(device)).backward(slope.to(device))
    plain(given).backward(slope.double())
    check(fast.weight.grad, plain.weight.grad)


class BreaksBeforeItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 1027)

    def forward(self, x, labels):
        logits = self.head(x)
        torch._dynamo.graph_break()
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


@slow
def test_the_gradient_of_an_odd_vocabulary_crosses_a_graph_break_with_padded_rows():
    fast = agree(
        BreaksBeforeItsLoss().bfloat16(),
        lambda m: m(randn(2, 5, 16).bfloat16(), tokens(2, 5)).backward(),
        rtol=0.02,
        atol=2e-3,
    )
    plans = [each._latest.plan for each in tw.engines(fast)]
    assert (
        sum(x.strides == (5 * 1032, 1032, 1) for plan in plans for x in (*plan.steps.inputs, *plan.steps.results)) == 2
    )


@slow
def test_a_reentrant_checkpoint_drops_the_same_elements_twice():
    def forward(x):
        return F.dropout(x, 0.5) * (2 if x.sum() > 0 else 3)

    x = randn(500).bfloat16().requires_grad_()
    result = checkpoint(tw.accelerate(Function(forward)), x, use_reentrant=True)
    result.sum().backward()
    assert torch.equal(result == 0, x.grad == 0)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.norm = nn.Linear(8, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 32), nn.Linear(32, 8)

    def forward(self, x):
        hidden = self.up(self.norm(self.before(x)))
        return self.down(0.5 * hidden * (1 + torch.tanh(0.8 * (hidden + 0.04 * hidden**3))))


@slow
@pytest.mark.parametrize(("width", "is_symbolic"), [(136, False), (259, True)])
def test_a_norms_backward_also_sums_its_columns(width, is_symbolic, target, device, monkeypatch):
    monkeypatch.setattr(column_sums, "FEWEST_ROWS", 2)
    plain, x = randomised(Layer(width)).half().double(), torch.randn(3, 143, 8).half().double()
    fast, given = tw.accelerate(copy.deepcopy(plain).to(device, torch.half), target=target), x.to(device).half()
    torch._dynamo.mark_dynamic(given, [1] * is_symbolic)
    for each, y in ((fast, given), (plain, x)):
        each(y).square().sum().backward()
    for got, want in zip(gradients(fast), gradients(plain), strict=True):
        check(got, want, torch.half)
    names = [call.name for call in tw.engines(fast)[-1].report().kernels]
    assert ("reduction_with_column_sums" in names) == (target != "cpu")


class WithLogits(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.head = nn.Linear(8, 11, bias)

    def forward(self, x, labels):
        logits = self.head(x)
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits


@slow
@pytest.mark.parametrize("bias", [False, True])
def test_changing_a_result_that_the_backward_reads_is_an_error(bias):
    loss, logits = tw.accelerate(WithLogits(bias).to(DEVICE).bfloat16())(randn(2, 5, 8).bfloat16(), tokens(2, 5))
    logits.detach().mul_(2)
    with pytest.raises((RuntimeError, tw.TilewrightError), match=r"in ?place"):
        loss.backward()


@slow
def test_a_small_resnet_follows_pytorchs_loss_curve_and_running_statistics():
    def step(module):
        images, labels, losses = randn(4, 8, 3, 24, 24), tokens(4, 8), []
        optimiser = torch.optim.SGD(module.parameters(), 0.003, momentum=0.9)
        for number in range(50):
            optimiser.zero_grad()
            losses.append(module(images[number % 4], labels[number % 4]).loss)
            losses[-1].backward()
            optimiser.step()
        assert losses[-1] < 0.9 * losses[0]
        return losses

    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=11)
    agree(transformers.ResNetForImageClassification(config), step, rtol=0.02, atol=0.02)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(72, 72) for _ in "qkv")

    def forward(self, x):
        q, k, v = (layer(x) for layer in self.layers)
        return q * k.sigmoid() + v


@slow
def test_the_weight_gradients_of_one_input_share_their_a(target, device, monkeypatch):
    monkeypatch.setattr(sums, "SHORTEST_SHARER", 2)
    plain, x = Projections().bfloat16().double(), torch.randn(2, 75, 72).bfloat16().double()
    fast = tw.accelerate(copy.deepcopy(plain).to(device, torch.float32), target=target)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        found = fast(x.to(device).float())
    for each in (found, plain(x)):
        each.square().sum().backward()
    for got, want in zip(gradients(fast), gradients(plain), strict=True):
        check(got, want, tolerance=5e-2)
    assert any("tilewright.swapped_mm" in call.operators for call in tw.engines(fast)[-1].report().kernels)


def above_the_third(h):
    gate = (h * 1.7).sin()
    return gate * (gate >= gate.topk(3).values[:, -1:])


def by_groups(h):
    groups = (torch.arange(len(h), device=h.device) % 4)[:, None].expand(h.shape)
    return h.new_zeros(4, h.shape[1]).scatter_reduce(0, groups, F.silu(h), "amax", include_self=False)


EXTREMA = {
    "scattered": by_groups,
    "whole": lambda h: (h * 1.7 + 0.1).max(),
    "norm": lambda h: torch.linalg.vector_norm(h * 1.3 + 0.1, torch.inf, 1),
    "checkpointed": lambda h: checkpoint(lambda h: F.silu(h).softmax(1), h, use_reentrant=False).amax(1),
    "gated": lambda h: F.silu(h).T.amax(0),
    "threshold": above_the_third,
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "scattered")) for x in EXTREMA])
def test_an_extremum_finds_its_element_although_fusion_skips_roundings(name):
    """Each row, column and group has clear winners, so rounding chooses no other element."""
    grid = (torch.arange(12)[:, None] * 5 + torch.arange(13)) % 13 * 0.06 + torch.arange(12)[:, None] * 0.004
    grid[3, 4] = 0.85
    plain = nn.Sequential(nn.Linear(12, 13, bias=False), Function(EXTREMA[name]))
    plain[0].weight.data = grid.T.bfloat16().double().contiguous()
    fast = tw.accelerate(copy.deepcopy(plain).to(DEVICE, torch.bfloat16))
    x = torch.eye(12).bfloat16() * 1.01
    fast(x.to(DEVICE)).sum().backward()
    plain(x.double()).sum().backward()
    assert_close(fast[0].weight.grad.cpu().double(), plain[0].weight.grad, rtol=0.05, atol=0.02)


def contrastive(z):
    return F.cross_entropy(z, torch.arange(len(z), device=z.device))


def written_out(weights):
    return -(weights.diagonal() / weights.sum(1)).log().mean()


SHARP = {
    "scaled": lambda h, scale: contrastive(h * scale) + contrastive((h * scale).T),
    "widened": lambda h, scale: contrastive(h.to(torch.promote_types(h.dtype, torch.float32)) * scale),
    "capped": lambda h, scale: contrastive((h * 0.7).tanh() * 40) * scale,
    "written out": lambda h, scale: written_out((h * scale).to(torch.promote_types(h.dtype, torch.float32)).exp()),
    "logsumexp": lambda h, scale: ((h * scale).logsumexp(1) - (h * scale).diagonal()).mean(),
    "attention": lambda h, scale: F.scaled_dot_product_attention(
        *(x[None, None] for x in (h * scale, h * scale, h))
    ).sum(),
}


class Matching(nn.Module):
    def __init__(self, keys, loss):
        super().__init__()
        self.keys, self.scale, self.loss = nn.Parameter(keys), nn.Parameter(torch.tensor(25.3)), loss

    def forward(self, x):
        return self.loss(x @ self.keys.T, self.scale)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "widened")) for x in SHARP])
def test_confident_predictions_have_gradients_as_exact_as_pytorchs(name):
    x = F.normalize(randn(64, 32)).bfloat16()
    fast, plain = twins(Matching(F.normalize(x + 0.12 * randn(64, 32)), SHARP[name]).bfloat16())
    pairs = (fast, x), (plain, x), (copy.deepcopy(plain).double(), x.double())
    ours, eager, want = (torch.autograd.grad(each(y), each.keys)[0].double() for each, y in pairs)
    assert (ours - want).norm() <= 2 * (eager - want).norm()


@slow
def test_checkpointed_logits_are_not_saved():
    loss = Matching(randn(64, 32), SHARP["scaled"]).bfloat16()
    module = Function(lambda x: checkpoint(loss, x, use_reentrant=False))
    assert (64, 64) not in saved_by(tw.accelerate(module), randn(64, 32).bfloat16().requires_grad_())


class LookedUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(8, 40), nn.Parameter(torch.arange(200.0))

    def forward(self, x):
        hidden = self.layer(x)
        return self.table[(hidden * 20.3 + 100).long()], hidden.sin()


@slow
def test_a_gradient_goes_to_the_index_that_the_forward_computed():
    module = tw.accelerate(LookedUp().to(DEVICE, torch.bfloat16))
    found, other = module(randn(20, 8).bfloat16())
    (found.sum() + other.sum()).backward()
    assert torch.equal(module.table.grad.long(), found.long().flatten().bincount(minlength=200))


def cubed(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def factored(x):
    x = x * 2 + 1
    return ((x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh() + 1) * x * 0.5 * 3


def with_another_slope(x):
    return 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044715 * x**3)))


def with_its_tanh_returned(x):
    gate = torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + gate) + gate


@pytest.mark.parametrize("function", [cubed, factored, with_another_slope, with_its_tanh_returned])
def test_a_written_out_gelu_becomes_one_operator(function):
    def folding(graph, _):
        fold_gelus(graph)
        assert any(node.target is F.gelu for node in graph.graph.nodes) == (function in (cubed, factored))
        graph.recompile()
        return graph

    x = randn(50).requires_grad_()
    results = torch.compile(function, backend=folding, fullgraph=True)(x), function(x)
    assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in results))


class WithFloats(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout, self.gain = nn.LayerNorm(8), nn.Dropout(0.0), 2.0

    def forward(self, x):
        return self.dropout(self.norm(x)) * self.gain


@slow
def test_a_dynamic_graph_is_traced_once_and_follows_its_floats():
    plain, graphs = WithFloats().to(DEVICE), []
    fast = torch.compile(plain, backend=lambda *args: graphs.append(args[0]) or backend(*args), dynamic=True)
    for eps, gain, traces in ((1e-5, 2.0, 1), (1e-5, 3.0, 1), (0.5, 3.0, 2)):
        plain.norm.eps, plain.gain, x = eps, gain, randn(5, 8).requires_grad_()
        assert_close(*(torch.autograd.grad(each(x).sin().sum(), x) for each in (fast, plain)))
        assert len(graphs) == traces
