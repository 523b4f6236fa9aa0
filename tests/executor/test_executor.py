"""Executables with symbols, and the variants of kernels that linking chooses."""

import json

import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright.language as T
from tilewright.executor import executor as executors
from tilewright.executor.executable import Block, Executable, KernelLaunch, View
from tilewright.executor.executor import Executor
from tilewright.executor.replay import Replayer
from tilewright.executor.saved.manifest import Encoder, decode_executable, decode_kernels
from tilewright.ir import host
from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.expr import Var, call, cast, equal, maximum, select
from tilewright.runtime.cpu import CpuExecutable

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def symbolic():
    """Doubles all but the first four elements, twice. It takes lengths that are multiples of 4."""
    length = T.dynamic("length")

    @T.prim_func
    def double(x: T.Tensor((length,), "float32"), y: T.Tensor((length,), "float32")):
        with T.Kernel(T.ceildiv(length, 32), threads=32) as block:
            for i in T.Parallel(32):
                y[block * 32 + i] = x[block * 32 + i] * 2

    kernel, n = CpuExecutable.of(double.program), host.symbol("n")
    x = View(Block("x", n * 4), torch.float32, (n,), (1,), 0)
    half, y = (View(Block(name, (n - 4) * 4), torch.float32, (n - 4,), (1,), 0) for name in ("half", "y"))
    tail = View(x.block, torch.float32, (n - 4,), (1,), 4)
    steps = KernelLaunch(kernel, (tail, half, n - 4)), KernelLaunch(kernel, (half, y, n - 4))
    return Executable(steps, (x,), (y,), symbols={"n": (0, 0)}, guards=(n > 4, equal(n % 4, 0)))


def through_json(executable):
    encoder = Encoder()
    fields = encoder.executable(executable, {})
    target = {"kind": "cpu", "machine": "", "features": []}
    text = json.dumps([fields, {"target": target, "kernels": encoder.kernels, "libraries": encoder.libraries}])
    fields, manifest = json.loads(text)
    return decode_executable(fields, decode_kernels(manifest, encoder.code))[0]


@pytest.mark.parametrize("carry", [lambda executable: executable, through_json], ids=["live", "stored"])
def test_one_executable_serves_each_size_that_its_guards_allow(symbolic, carry, monkeypatch):
    monkeypatch.setattr(executors, "MOST_INSTANCE_BYTES", 6000)
    executor = Executor(carry(symbolic), CPU)
    for size in (8, 100, 36, 1000, 8):
        x = torch.randn(2 * size)[::2]
        assert torch.equal(executor.call([x], {}, Replayer())[0], x[4:] * 4)
    assert list(executor._instances) == [(36,), (1000,), (8,)]
    assert executor.instance([x]) is executor.instance([x.clone()])
    for x in (torch.ones(4), torch.ones(10), torch.ones(8, 1), torch.ones(8).double()):
        with pytest.raises(tw.TilewrightError, match="does not serve"):
            executor.call([x], {}, Replayer())


def test_a_host_expression_never_wraps_and_means_the_same_in_each_form():
    n, scale = Var("n", INT32), Var("scale", FLOAT32)
    expr = select(n % 3 < 1, cast(n * scale, INT32), maximum(n * n // -7, call("neg", n))) + n * 2**20
    expr = host.renamed(expr, {n: "a0", scale: "a1"})
    assert host.from_tree(json.loads(json.dumps(host.to_tree(expr)))) is expr
    for size in (0, 4, 9, 2**30):
        wanted = (int(size * 0.5) if size % 3 < 1 else max(size * size // -7, -size)) + size * 2**20
        values = {"a0": size, "a1": 0.5}
        assert host.evaluate(expr, values) == eval(host.text(expr), values) == wanted


def test_weights_may_move_to_addresses_that_are_not_aligned(target):
    device = "cuda" if target.startswith("cuda") else "cpu"
    module, x = nn.Linear(64, 32, device=device).half(), torch.randn(40, 64, device=device).half()
    engine = tw.compile_model(module, (x,), target=target)
    for start in (0, 1, 8, 3):
        flat = torch.randn(start + 32 * 64, device=device).half() / 8
        module.weight.data = flat[start:].view(32, 64)
        torch.testing.assert_close(engine(x), module(x), atol=1e-2, rtol=1e-2)
