"""A loaded engine gives no answer that was traced for tensors which lie, or are repeated, in another way."""

import pytest
import torch

import tilewright as tw
from tests.executor.saved.test_engines import DEVICE, Function


@pytest.fixture
def loaded(tmp_path):
    def loaded(function, *calls):
        engine = tw.compile_model(Function(function), calls[0])
        for args in calls[1:]:
            engine(*args)
        engine.save(tmp_path / "engine")
        return tw.load_engine(tmp_path / "engine")

    return loaded


def tensors(count):
    return [torch.randn(3, 4, device=DEVICE) for _ in range(count)]


ASKING = {
    "operator": lambda a, b, c: a + c if a is b else a - c,
    "constant": lambda a, b, c: a + torch.tensor(float(a is b), device=a.device),
    "result": lambda a, b, c: (a + c, a is b),
    "only two of three": lambda a, b, c: a + c if a is b and b is not c else a - c,
}


@pytest.mark.parametrize("function", ASKING.values(), ids=ASKING)
def test_a_repeated_tensor_is_refused_where_the_module_asks(loaded, function):
    a, b, c = tensors(3)
    engine = loaded(function, (a, b, c))
    for args in ((a, b, c), (a, b, a)):
        torch.testing.assert_close(engine(*args), function(*args))
    with pytest.raises(tw.TilewrightError, match=r"`args\[1\]` is `args\[0\]`"):
        engine(a, a, c)


def test_a_repeat_that_was_met_is_saved_beside_distinct_tensors(loaded):
    a, b, c = tensors(3)
    engine = loaded(ASKING["operator"], (a, a, c))
    for args in ((b, b, c), (a, b, c)):
        torch.testing.assert_close(engine(*args), ASKING["operator"](*args))


def test_a_module_that_needs_one_tensor_twice_takes_nothing_else(loaded):
    def function(query, key):
        assert query is key
        return query.add_(1) + key

    a, b = tensors(2)
    engine, wanted = loaded(function, (a, a)), 2 * (b + 1)
    torch.testing.assert_close(engine(b, b), wanted)
    with pytest.raises(tw.TilewrightError, match="all tensors are distinct"):
        engine(a, b)


@pytest.mark.parametrize("count", [2, 7])
def test_a_module_that_never_asks_takes_any_repeats(loaded, count):
    def function(*xs):
        return xs[0] - xs[-1], xs[0], xs[1], xs[0].neg(), xs[1].neg()

    xs = tensors(count)
    engine = loaded(function, xs)
    for args in (xs, xs[:1] * count, xs[:-1] + xs[:1], xs[1:2] + xs[1:]):
        torch.testing.assert_close(engine(*args), function(*args))


def test_asking_is_noticed_among_many_tensors(loaded):
    xs = tensors(7)
    engine = loaded(lambda *xs: ASKING["only two of three"](*xs[4:]), xs)
    with pytest.raises(tw.TilewrightError, match="one tensor"):
        engine(*xs[:5], xs[4], xs[6])


def test_strides_that_python_reads_are_guarded(loaded):
    def function(x):
        return x + x.stride(0)

    rows, columns, wide = tensors(1)[0], torch.randn(4, 3, device=DEVICE).t(), torch.randn(3, 8, device=DEVICE)
    engine = loaded(function, (rows,), (columns,))
    for x in (rows, columns):
        torch.testing.assert_close(engine(x), function(x))
    with pytest.raises(tw.TilewrightError, match=r"must have the strides .*, not \(8, 1\)"):
        engine(wide[:, :4])


@pytest.mark.parametrize("maybe_a_view", [torch.Tensor.contiguous, torch.flatten, lambda x: x.t().contiguous()])
def test_strides_that_decide_whether_a_write_gets_through_are_guarded(loaded, maybe_a_view):
    def function(x, y):
        return maybe_a_view(x).add_(1).sum() + y

    x, y = tensors(2)
    engine, columns = loaded(function, (x, y)), torch.randn(4, 3, device=DEVICE).t()
    twin = x.clone()
    torch.testing.assert_close((engine(x, columns), x), (function(twin, columns), twin))
    with pytest.raises(tw.TilewrightError, match=r"`args\[0\]` must have the strides \(4, 1\)"):
        engine(columns, y)


def test_attributes_of_an_input_are_saved_and_others_are_refused(loaded):
    plain, doubled, tripled = tensors(3)
    doubled.scale, tripled.scale = 2, 3
    engine = loaded(lambda x: x * getattr(x, "scale", 1), (doubled,), (plain,))
    torch.testing.assert_close(engine(doubled), doubled * 2)
    torch.testing.assert_close(engine(plain), plain)
    with pytest.raises(tw.TilewrightError, match="scale=3"):
        engine(tripled)
