"""Inputs and comparisons that the language's tests share."""

import torch

import tilewright as tw


def whole(*shape, dtype=torch.float32, lo=-3, hi=3):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(lo, hi + 1, shape).to(dtype)


def check(got, want, rtol=0.0, atol=0.0):
    torch.testing.assert_close(got.cpu().double(), torch.as_tensor(want).cpu().double(), rtol=rtol, atol=atol)


def run(program, target, *inputs):
    """Launches a program on copies of `inputs` and zeroed tensors for its other parameters; gives each by name."""
    kernel = tw.compile(program, target=target)
    values = [*inputs, *(torch.zeros(param.shape, dtype=param.dtype) for param in kernel.params[len(inputs) :])]
    values = [value.to(kernel.device_kind, copy=True) if torch.is_tensor(value) else value for value in values]
    kernel(*values)
    return {
        param.name: value.cpu() for param, value in zip(kernel.params, values, strict=True) if torch.is_tensor(value)
    }
