"""A compiled model fails where PyTorch fails, and nowhere else. Effects happen on every call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.graph.helpers import Function, agrees, build

TABLE = torch.arange(20.0).view(5, 4)

# Each has `table`, and three indices into its five rows. The flag says whether a negative index counts from the end.
INDEXED = {
    "index": (lambda table, i: table[i], True),
    "embedding": (lambda table, i: F.embedding(i, table), False),
    "gather": (lambda table, i: table.gather(0, i[:, None].expand(3, 4)), False),
    "index_select": (lambda table, i: table.index_select(0, i), False),
    "index_put": (lambda table, i: table.index_put((i,), table[0]), True),
    "index_copy": (lambda table, i: table.index_copy(0, i, table[:3]), False),
    "index_fill": (lambda table, i: table.index_fill(0, i, 7), True),
    "scatter": (lambda table, i: table.scatter(0, i[:, None], 3.0), False),
    "one_hot": (lambda table, i: F.one_hot(i, 5), False),
    "max_unpool": (lambda table, i: F.max_unpool1d(table[None, :1, :3], i[None, None], 2, output_size=[5]), False),
    "sliced away": (lambda table, i: table[i][:1], True),
    "never read": (lambda table, i: (table[i], table + 1)[1], True),
}


def fails(target, engine, *args, match):
    if not target.startswith("cuda"):  # A failed assertion ends the process's use of a GPU.
        with pytest.raises(tw.TilewrightError, match=match):
            engine(*args)


@pytest.mark.parametrize("name", INDEXED)
def test_a_computed_index_out_of_range_fails(target, device, name):
    function, wraps = INDEXED[name]
    engine = agrees(lambda table, i: function(table, i - 1), (TABLE, torch.tensor([1, 5, 3])), target, device)
    for index in (5, 2**32 + 1, -6 if wraps else -1):
        fails(target, engine, TABLE, torch.tensor([1, 2, index + 1]), match="out of range in `.+`.* 5 entries")
    good = torch.tensor([3, 1, -5 if wraps else 0])
    torch.testing.assert_close(engine(TABLE.to(device), good.to(device) + 1).cpu(), function(TABLE, good))


def test_a_failed_call_does_not_write_the_cache(target, device):
    def model(cache, start):
        return cache.index_copy_(0, start + torch.arange(2, device=start.device), torch.ones_like(cache[:2])).sum()

    engine, cache = agrees(model, (TABLE, torch.tensor(3)), target, device), TABLE.clone()
    fails(target, engine, cache, torch.tensor(4), match="range in `index_copy`")
    assert torch.equal(cache, TABLE)


def test_layers_share_one_launch_for_their_checks(target, device):
    def model(start, *tables):
        return [table[start + torch.arange(2, device=start.device)] for table in tables]

    engine = agrees(model, (torch.tensor(1), *(torch.randn(5 + k % 3, 4) for k in range(20))), target, device)
    assert [each.name for each in engine.report().kernels].count("assertions") == 1


def test_an_index_that_must_be_in_range_is_not_checked(target, device):
    def model(table, i):
        return table[i % 5], table[i.clamp(0, 4)], table.gather(1, table.argmax(1, keepdim=True))

    engine = agrees(model, (TABLE, torch.tensor([-7, 2, 99])), target, device)
    assert "assertions" not in [each.name for each in engine.report().kernels]


def test_masked_lanes_and_padding_raise_no_alarm(target, device):
    def model(table, i):
        rows = torch.cat([table[i - 3], F.pad(table[i - 4], (0, 0, 2, 2))])
        return rows, F.pad(1000 // i, (3, 3))

    agrees(model, (TABLE, torch.randint(4, 8, (301,))), target, device)


@pytest.mark.parametrize(
    "function",
    [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")],
    ids=["floor_divide", "remainder", "fmod", "div"],
)
def test_integer_division_by_zero_fails_on_the_cpu(target, device, function):
    a, b = torch.tensor([7, -7, 9, -8], dtype=torch.int32), torch.tensor([3, 3, -3, 0], dtype=torch.int32)
    engine = agrees(lambda a, b: function(a, b - 1), (a, b), target, device)
    fails(target, engine, a, torch.tensor([3, 3, 1, 3], dtype=torch.int32), match="division by zero in `")


def test_an_assertion_fails_with_its_own_message(target, device):
    def model(x):
        torch._assert_async((x > 0).all(), 'a "variance" is not 100% positive')
        scales = x.rsqrt()
        scales[0] = 0
        return scales

    engine = agrees(model, (torch.rand(70) + 1,), target, device)
    fails(target, engine, torch.arange(70.0), match='a "variance" is not 100% positive')


def test_binary_cross_entropy_takes_only_probabilities():
    engine = agrees(F.binary_cross_entropy, (torch.rand(9), torch.rand(9)))
    fails("cpu", engine, torch.rand(9) + 1, torch.rand(9), match="between 0 and 1")


def test_an_operator_in_pytorch_checks_its_indices_even_if_its_result_is_unused():
    def model(scores, labels):
        scores.cfloat().index_fill(0, labels, 1)
        return scores + 1

    with pytest.warns(UserWarning, match="runs in PyTorch"):
        engine = tw.compile_model(Function(model), (TABLE, torch.zeros(5).long()))
    with pytest.raises(IndexError, match="out of"):
        engine(TABLE, torch.arange(5) * 2)


def test_every_draw_happens_in_order():
    def model(x):
        torch.randperm(3)
        return x + torch.randperm(4), x + torch.randperm(4), x.multinomial(2), torch.poisson(x)

    with pytest.warns(UserWarning, match="runs in PyTorch"):
        engine = tw.compile_model(Function(model), (torch.ones(4),))
    found = []
    for function in (engine, model):
        torch.manual_seed(1)
        found.append([function(torch.ones(4)) for _ in range(2)])
    torch.testing.assert_close(*found)


def test_an_unused_draw_is_no_fallback():
    engine = build(Function(lambda x: (torch.rand(()), x + 1)[1]), (torch.ones(4),), "cpu", "cpu")
    before = torch.get_rng_state()
    engine(torch.ones(4))
    assert not torch.equal(before, torch.get_rng_state())


def test_a_custom_operator_runs_even_if_its_result_is_unused():
    seen = []

    @torch.library.custom_op("failures::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.sum().item())
        return x.clone()

    note.register_fake(torch.empty_like)

    class Noted(nn.Module):
        def forward(self, x):
            note(x * 2)
            return x + 1

    with pytest.warns(UserWarning, match="runs in PyTorch"):
        engine = tw.compile_model(Noted(), (torch.ones(4),))
    for scale in (1, 2):
        engine(torch.ones(4) * scale)
    assert seen == [8, 16]


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.cross_entropy(x[:, None].expand(-1, 3, -1), (y > 0).long()),
        lambda x, y: x.index_add(0, torch.arange(4), y),
        lambda x, y: x.index_put((torch.arange(4),), y),
        lambda x, y: x.index_put((y > 0,), x[0, 0]),
        lambda x, y: x.put(torch.arange(20), y),
        lambda x, y: x.slice_scatter(y, 0, 0, 4),
        lambda x, y: x.select_scatter(y[0], 0, 1),
        lambda x, y: x.diagonal_scatter(y[0, 1:]),
    ],
)
@torch.no_grad()
def test_shapes_that_only_pytorchs_kernel_rejects(function):
    fast, x = tw.accelerate(Function(function)), torch.randn(4, 5)
    torch.testing.assert_close(fast(x, y := torch.randn(4, 5)), function(x, y))
    assert not tw.engines(fast)[0].report().fallbacks
    with pytest.raises((RuntimeError, IndexError)):
        fast(x, torch.randn(4, 6))


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_number_that_its_dtype_cannot_hold_is_rejected():
    agrees(lambda x: x + torch.full((2,), -255, dtype=torch.uint8), (torch.zeros(2),))
    with pytest.raises(RuntimeError, match="overflow"):
        tw.compile_model(Function(lambda x: x + torch.full((2,), 128, dtype=torch.int8)), (torch.zeros(2),))(
            torch.zeros(2)
        )


def assigned(x, n):
    (x := x.clone())[x > 0] = n
    return x


NARROWED = {
    "tensor": lambda x, n: x + torch.tensor(n, dtype=x.dtype),
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "fill_": lambda x, n: x.clone().fill_(n),
    "assignment": assigned,
    "where": lambda x, n: torch.where(x > 0, n, x),
    "clamp": lambda x, n: x.clamp(max=n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "scatter": lambda x, n: x.scatter(0, torch.arange(1), n),
    "alpha": lambda x, n: x.add(x, alpha=n),
}


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [
        ("tensor", torch.uint8, 255),
        ("masked_fill", torch.float16, 65504),
        *(pytest.param(name, torch.int8, 127, marks=pytest.mark.slow) for name in NARROWED),
    ],
)
def test_a_size_that_a_dtype_cannot_hold_is_rejected(name, dtype, most):
    def function(x):
        return NARROWED[name](x, len(x))

    fast, x = tw.accelerate(Function(function)), torch.arange(most + 1).to(dtype)
    for size in (100, most):
        assert torch.equal(fast(x[:size]), function(x[:size]))
        assert not tw.engines(fast)[0].report().fallbacks
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x)
