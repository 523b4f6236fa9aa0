"""Random numbers have their distributions, follow PyTorch's generator, and on a GPU are PyTorch's own."""

import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as T
from tests.graph.helpers import Function, build
from tilewright.graph.ops.random_numbers import Reservation

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Each is given ones, and has this mean and this standard deviation.
DRAWS = {
    "rand": (lambda x: torch.rand(x.shape, device=x.device), 0.5, 12**-0.5),
    "rand_like": (lambda x: torch.rand_like(x.mT, dtype=torch.bfloat16), 0.498, 12**-0.5),
    "uniform_": (lambda x: x.half().uniform_(-3, 1), -1, 4 * 12**-0.5),
    "randn_like": (torch.randn_like, 0, 1),
    "normal_": (lambda x: x.clone().normal_(2, 3), 2, 3),
    "normal": (lambda x: torch.normal(x, 2 * x), 1, 2),
    "randint": (lambda x: torch.randint(-2, 5, x.shape, device=x.device), 1, 2),
    "wide randint_like": (lambda x: torch.randint_like(x, 2**50, dtype=torch.int64), 2**49, 2**50 * 12**-0.5),
    "random_": (lambda x: x.to(torch.uint8).random_(256), 127.5, 73.9),
    "bernoulli_": (lambda x: x.bool().bernoulli_(0.2), 0.2, 0.4),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.8), 0.8, 0.4),
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.5),
    "native_dropout": (lambda x: torch.native_dropout(x, 0.2, True)[0], 1, 0.5),
    "dropout_": (lambda x: F.dropout(x * 1, 0.5, inplace=True), 1, 1),
}


def all_draws(x):
    return [draw(x) for draw, _, _ in DRAWS.values()]


def seeded(seed, function, *args):
    torch.manual_seed(seed)
    return function(*args)


def test_philox_gives_its_authors_known_answers(target, device):
    @T.prim_func
    def main(Given: T.Tensor((3, 3), "uint64"), Out: T.Tensor((3, 4), "uint32")):
        with T.Kernel(1, threads=32):
            for i, word in T.Parallel(3, 4):
                Out[i, word] = T.philox(Given[i, 0], Given[i, 1], Given[i, 2], word)

    given = [[0] * 3, [2**64 - 1] * 3, [0x299F31D0A4093822, 0x85A308D3243F6A88, 0x0370734413198A2E]]
    found = tw.compile(main, out_idx=[1], target=target)(torch.tensor(given, dtype=torch.uint64).to(device))
    assert found.tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


def test_draws_have_their_distributions_and_are_independent():
    x = torch.ones(200, 201)
    engine = build(Function(all_draws), (x,), "cpu", "cpu")
    first, second = (torch.stack([each.flatten().double() for each in engine(x)]) for _ in range(2))
    means, deviations = torch.tensor([facts for _, *facts in DRAWS.values()]).double().T
    error = 5 / math.sqrt(x.numel())
    assert ((first.mean(1) - means).abs() < error * deviations).all()
    assert ((first.std(1) / deviations - 1).abs() < error).all()
    series = torch.cat([first, second, first.roll(1, 1), first.roll(2, 1), first.roll(201, 1)])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < error


def test_the_generators_state_decides_every_call(target, device):
    x = torch.ones(5, 12, device=device)
    engine = build(Function(lambda x: F.dropout(x, 0.5) + torch.rand_like(x)), (x,), target, device)

    def calls():
        return torch.stack([engine(x) for _ in range(4)])

    found = seeded(1, calls)
    assert len(found.unique(dim=0)) == 4 and not torch.equal(found, seeded(2, calls))
    torch.manual_seed(1)
    with torch.random.fork_rng(devices=[x.device] * x.is_cuda):
        calls()
    assert torch.equal(calls(), found)


def test_the_first_numbers_of_seed_0_are_those_of_pytorch_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Reservation, "__call__", lambda _, *counts: [torch.zeros(len(counts), 4, dtype=torch.int64)])
    x = torch.ones(3)
    engine = build(Function(lambda x: torch.stack([torch.rand_like(x), torch.randn_like(x)])), (x,), "sim", "cpu")
    wanted = torch.tensor([[0.3990, 0.5167, 0.0249], [-0.9247, -0.4253, -2.6438]])
    torch.testing.assert_close(engine(x), wanted, rtol=0, atol=1e-4)


def test_layers_share_their_kernel_and_one_call_of_the_host(monkeypatch):
    weight = torch.randn(16, 16)

    def model(x):
        for _ in range(3):
            x = F.dropout(x @ weight, 0.1)
        return x @ weight

    engine = build(Function(model), (torch.ones(32, 16),), "cpu", "cpu")
    assert len({call.kernel for call in engine.report().kernels[:3]}) == 1
    calls = []
    monkeypatch.setattr(Reservation, "__call__", lambda _, *counts: calls.append(counts) or [torch.zeros(3, 4).long()])
    engine(torch.ones(32, 16))
    assert calls == [(128, 128, 128)]


def test_a_symbolic_plan_draws_what_a_static_one_does():
    model = Function(lambda x: F.dropout2d(x, 0.5) * torch.randn_like(x))
    free = {"args": ({0: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)}
    x = torch.ones(3, 4, 2, 7)
    engines = build(model, (torch.ones(2, 4, 2, 5),), "cpu", "cpu", free), build(model, (x,), "cpu", "cpu")
    torch.testing.assert_close(*(seeded(3, engine, x) for engine in engines))


def test_another_generator_stays_with_pytorch():
    generator = torch.Generator()
    with pytest.warns(UserWarning, match="generator of its own"):
        engine = tw.compile_model(Function(lambda x: x + torch.rand(4, generator=generator)), (torch.zeros(4),))
    generator.manual_seed(4)
    assert torch.equal(engine(torch.zeros(4)), torch.rand(4, generator=generator.manual_seed(4)))


@needs_a_gpu
@pytest.mark.parametrize("shape", [(5, 12), (1500, 1004)])
def test_a_gpu_gives_pytorchs_numbers_and_leaves_its_state(shape):
    x = torch.ones(shape, device="cuda")
    engine = build(Function(all_draws), (x,), "cuda", "cuda")
    found, wanted = (
        seeded(2**63 + 5, lambda f: [f(x) for _ in range(3)] + [torch.rand_like(x)], f) for f in (engine, all_draws)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=5e-5)


@needs_a_gpu
def test_each_replay_of_a_users_graph_draws_anew():
    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    engine = build(Function(lambda x: x * torch.rand_like(x)), (x,), "cuda", "cuda")
    engine(x)
    with torch.cuda.graph(graph):
        out = engine(x)
    first, again = (
        seeded(1, lambda: torch.stack([(graph.replay(), out.clone())[1] for _ in range(2)])) for _ in range(2)
    )
    assert torch.equal(first, again) and not torch.equal(*first)
