"""The right answer is the same module run by PyTorch in float64 on the CPU."""

import copy

import torch
from torch import nn
from torch.utils import _pytree as pytree

import tilewright as tw

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def randomised(module):
    """Default scales of one and shifts of zero would hide indexing mistakes."""
    for name, tensor in module.state_dict().items():
        if tensor.dim() == 1 and name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() == 1:
            tensor.normal_(0, 0.5)
    return module.eval()


def reference(module, args):
    args = [a.detach().cpu().double() if a.is_floating_point() else a.cpu() for a in args]
    with torch.no_grad():
        return copy.deepcopy(module).cpu().double()(*[a.clone() for a in args])


def check(got, want, dtype=torch.float32, tolerance=None):
    """Each error is within tolerance * (that value + a typical value)."""
    assert got.dtype == dtype
    tolerance = TOLERANCE[dtype] if tolerance is None else tolerance
    want = want.cpu().double()
    typical = want.square().mean().sqrt().item()
    torch.testing.assert_close(got.detach().cpu().double(), want, rtol=tolerance, atol=tolerance * typical)


def build(module, args, target, device, dynamic_shapes=None):
    """Compile; handing an operator back to PyTorch does not count as compiling it."""
    args = tuple(a.to(device) for a in args)
    engine = tw.compile_model(module.eval().to(device), args, target=target, dynamic_shapes=dynamic_shapes)
    assert engine.report().kernels and not engine.report().fallbacks
    return engine


def compare(module, args, target, device, tolerance=None):
    """Compile on other values than are run, so that nothing of the example can be baked in."""
    want = reference(module.eval(), args)
    examples = [torch.randn_like(a) if a.is_floating_point() else torch.ones_like(a) for a in args]
    engine = build(module, examples, target, device)
    check(engine(*[a.to(device) for a in args]), want, args[0].dtype, tolerance)
    return engine


def agrees(function, args, target="cpu", device="cpu", kernels=None):
    """Every result is eager's, with no fallback: exactly if it is no float. `kernels` are the launches to expect."""
    module = function if isinstance(function, nn.Module) else Function(function)
    with torch.no_grad():
        eager = pytree.tree_leaves(module.eval()(*[a.clone() for a in args]))
    wide = pytree.tree_leaves(reference(module, args))
    engine = build(module, args, target, device)
    results = pytree.tree_leaves(engine(*[a.clone().to(device) for a in args]))
    for number, (got, same, want) in enumerate(zip(results, eager, wide, strict=True)):
        try:
            if got.is_floating_point() and want.numel() and want.isfinite().all():
                check(got, want, same.dtype)
            else:
                torch.testing.assert_close(got.cpu(), same, equal_nan=True)
        except AssertionError as error:
            raise AssertionError(f"result {number}: {error}") from None
    if kernels is not None:
        assert [call.name for call in engine.report().kernels] == kernels, str(engine.report())
    return engine
