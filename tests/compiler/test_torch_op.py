"""A tile kernel is an operator to whatever traces PyTorch code, and takes other libraries' arrays."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright.language as T

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@tw.jit
def scale(x, factor: T.float32, power: int = 1, dtype=T.float32):
    width, rows = T.const("width"), T.dynamic("rows")
    x: T.Tensor[[rows, width], dtype]
    y = T.empty((rows, width), dtype)
    with T.Kernel(rows, threads=32) as row:
        for i in T.Parallel(width):
            y[row, i] = (x[row, i] * x[row, i] if power == 2 else x[row, i]) * factor
    return y


@tw.jit(out_idx=[2, 3])
def accumulator(n, step=1):
    @T.prim_func
    def accumulate(
        total: T.Tensor((n,), "float32"),
        x: T.Tensor((n,), "float32"),
        old: T.Tensor((n,), "float32"),
        signs: T.Tensor((n,), "int32"),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                old[i] = total[i]
                total[i] += x[i] * step
                signs[i] = T.if_then_else(x[i] > 0, 1, -1)

    return accumulate


@tw.jit
def exchange(state, x):
    state: T.Tensor[[8], T.float32]
    x: T.Tensor[[8], T.float32]
    old = T.empty((8,), T.float32)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(8):
            old[i] = state[i]
            state[i] = x[i]
    return old


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, device=DEVICE)

    def forward(self, x):
        return scale(self.linear(x), 0.5, power=2).relu() + 1

    def reference(self, x):
        return self.linear(x) ** 2 * 0.5 + 1


def test_an_eager_function_compiles_into_one_graph_whatever_varies():
    function = compiled(lambda x, factor: scale(x.sin(), factor, power=2, dtype=T.float32) + 1)
    for rows, width, factor in [(3, 8, 2.0), (5, 8, 2.0), (7, 8, 3.0), (7, 4, 3.0)]:
        x = randn(rows, width)
        torch.testing.assert_close(function(x, factor), x.sin() ** 2 * factor + 1)


def test_factories_are_called_inside_the_graph_and_their_kernels_write_in_place():
    def twice(total, x):
        accumulator(x.shape[0])(total, x)
        return accumulator(x.shape[0], step=2)(total, x)

    function = compiled(twice)
    for n in (8, 4):
        total, x = torch.ones(n, device=DEVICE), randn(n)
        old, signs = function(total, x)
        torch.testing.assert_close((old, total, signs), (1 + x, 1 + 3 * x, x.sign().int()))


def test_another_kernel_in_the_same_place_is_not_mistaken_for_the_first():
    function, x = compiled(lambda kernel, total, x: kernel(total, x)), randn(8)
    for step in (1, 2):
        total = torch.zeros_like(x)
        assert isinstance(function(accumulator(8, step), total, x), list)
        torch.testing.assert_close(total, x * step)


def test_an_argument_that_a_graph_cannot_hold_breaks_the_graph():
    @tw.jit(out_idx=[1])
    def mapper(options):
        @T.prim_func
        def shift(x: T.Tensor((8,), "float32"), y: T.Tensor((8,), "float32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(8):
                    y[i] = x[i] + options.shift

        return shift

    function, x = torch.compile(lambda options, x: mapper(options)(x * 2), backend="aot_eager"), randn(8)
    for shift in (1, 2):
        torch.testing.assert_close(function(SimpleNamespace(shift=shift), x), x * 2 + shift)


def test_a_tuned_function_is_tuned_while_it_is_traced():
    tuned = tw.autotune([{"power": 2}], warmup=1, rep=1)(scale)
    x = randn(3, 8)
    torch.testing.assert_close(compiled(lambda x: tuned(x, 2.0))(x), x**2 * 2)


@pytest.mark.skipif(DEVICE == "cpu", reason="Inductor takes a minute to build for a processor")
def test_inductor_keeps_the_layout_that_a_kernel_needs():
    x = randn(8, 8)
    torch.testing.assert_close(
        compiled(lambda x: scale(x.t().sin().contiguous(), 2.0) + 1, "inductor")(x), x.t().sin() * 2 + 1
    )


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_the_operator_and_keeps_a_size_free(strict):
    module = Scaled()
    program = torch.export.export(
        module, (randn(3, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict
    )
    assert "tilewright.scale_" in str(program.graph)
    x = randn(11, 8)
    torch.testing.assert_close(program.module()(x), module.reference(x))


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
@torch.no_grad()
def test_an_engine_calls_the_kernel():
    module, x = Scaled(), randn(3, 8)
    torch.testing.assert_close(tw.compile_model(module, (x,))(x), module.reference(x))


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
@torch.no_grad()
def test_an_engine_tells_what_a_kernel_writes_from_what_it_returns():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.zeros(8, device=DEVICE))

        def forward(self, x):
            return exchange(self.state, x)

    module, first, second = Delay(), randn(8), randn(8)
    engine = tw.compile_model(module, (first,))
    torch.testing.assert_close((engine(first), engine(second), module.state), (first * 0, first, second))


@torch.no_grad()
def test_a_saved_engine_holds_the_kernel(tmp_path, target, device):
    """Its operand is a slice, its rows vary, and its scalar is infinite."""

    class Sliced(nn.Module):
        def forward(self, x):
            return scale(x[:, 1:9].abs() + 1, -math.inf), scale(x[:, ::2].contiguous(), 0.5, power=2)

    sizes = ({0: torch.export.Dim("rows", min=2, max=9)},)
    engine = tw.compile_model(Sliced(), (torch.randn(3, 16, device=device),), target=target, dynamic_shapes=sizes)
    engine.save(tmp_path / "engine")
    x, callers = torch.randn(7, 16, device=device), [engine]
    for caller in callers if target.startswith("sim") else [*callers, tw.load_engine(tmp_path / "engine")]:
        torch.testing.assert_close(caller(x), (torch.full_like(x[:, :8], -math.inf), x[:, ::2] ** 2 / 2))


@torch.no_grad()
def test_a_saved_kernel_may_lack_a_tensor_and_solve_for_a_size(tmp_path):
    n, m = T.dynamic("n"), T.dynamic("m")

    @T.prim_func
    def differences(
        x: T.Tensor((n + 1,), "float32"), unused: T.Tensor((m,), "float32"), k: T.int32, y: T.Tensor((n,), "float32")
    ):
        with T.Kernel(n, threads=32) as i:
            y[i] = x[i + 1] - x[i] + k

    kernel = tw.compile(differences, out_idx=[3])

    class Model(nn.Module):
        def forward(self, x):
            return kernel(x, None, x.shape[0])

    sizes = ({0: torch.export.Dim("n", min=3, max=20)},)
    tw.compile_model(Model(), (randn(5),), dynamic_shapes=sizes).save(tmp_path / "engine")
    x = randn(17)
    torch.testing.assert_close(tw.load_engine(tmp_path / "engine")(x), x.diff() + 17)


def test_a_call_in_an_engine_that_does_not_fit_gets_the_kernels_own_error():
    class Misfit(nn.Module):
        def forward(self, total, x):
            return accumulator(8)(total, x)

    with pytest.raises(tw.TilewrightError, match="`x`"):
        tw.compile_model(Misfit(), (randn(8), randn(9)))(randn(8), randn(9))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return scale(x, 1.0, power=2)

    @staticmethod
    def backward(ctx, gradient):
        return scale(ctx.saved_tensors[0], 2.0) * gradient


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_kernels_make_an_autograd_function(wrap):
    x = randn(3, 8).requires_grad_()
    wrap(lambda x: Square.apply(x.sin()).sum())(x).backward()
    torch.testing.assert_close(x.grad, (2 * x).sin())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracer")
def test_torchscript_records_the_kernel_and_not_only_its_empty_result():
    kernel, x = scale.compile(randn(3, 8), 2.0), randn(3, 8)
    traced = torch.jit.trace(lambda x: kernel(x, 2.0), randn(3, 8))
    torch.testing.assert_close(traced(x), 2 * x)


def test_a_traced_call_is_refused_as_a_plain_one_is():
    class Wrong(nn.Module):
        def forward(self, x):
            return accumulator(8)(x)

    with pytest.raises(tw.TilewrightError, match="takes 2 argument"):
        torch.export.export(Wrong(), (randn(8),))


def test_a_module_that_holds_a_kernel_can_be_copied():
    module = nn.Module()
    module.kernel = accumulator(8)
    assert copy.deepcopy(module).kernel is module.kernel


class ExternCall:
    """An array that has nothing but the protocol."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_a_kernel_reads_and_writes_another_librarys_arrays():
    total, x = np.ones(8, np.float32), np.arange(8, dtype=np.float32)
    x.flags.writeable = False
    old, _ = accumulator(8)(total, x)
    np.testing.assert_array_equal(total, 1 + x)
    np.testing.assert_array_equal(np.from_dlpack(old), np.ones(8))


def test_an_eager_function_reads_its_sizes_from_any_array():
    x = randn(3, 8)
    torch.testing.assert_close(scale.with_options()(ExternCall(x), 2.0), x * 2)


@pytest.mark.parametrize(
    ("total", "message"),
    [
        (np.broadcast_to(np.ones(8, np.float32), 8), "`total` .* is a read-only array"),
        (np.ones(8, np.float32)[::-1], "negative strides"),
        (np.ones(8), "has dtype float64"),
        (np.ones(8, ">f4"), "cannot be shared through DLPack"),
        ([1.0] * 8, "or a DLPack array, not list"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(total, message):
    with pytest.raises(tw.TilewrightError, match=message):
        accumulator(8)(total, np.ones(8, np.float32))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_cupy_arrays_are_read_and_written_on_the_gpu():
    cupy = pytest.importorskip("cupy")
    total = cupy.ones(8, cupy.float32)
    old, _ = accumulator(8)(total, cupy.arange(8, dtype=cupy.float32))
    np.testing.assert_array_equal(total.get(), 1 + np.arange(8))
    np.testing.assert_array_equal(cupy.from_dlpack(old).get(), np.ones(8))


def test_jax_arrays_are_read_but_never_written(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(24.0).reshape(3, 8)
    doubled = scale.with_options()(x, 2.0)
    assert doubled.is_cuda == (x.device.platform == "gpu")
    np.testing.assert_array_equal(jnp.from_dlpack(doubled), 2 * x)
    with pytest.raises(tw.TilewrightError, match="read-only"):
        accumulator(8)(x[0], x[1])
