"""PyTorch's own samples of its operators, compiled and compared with eager. It prints a line of JSON for each.

    python -m tests.graph.ops.samples --dtypes float32 float16 int64 --target sim --only cumsum gather

Importing those samples changes PyTorch's global state, so this runs in a process of its own.
"""

import argparse
import json
import sys
import types
import unittest
import warnings

import torch
from torch.utils import _pytree as pytree

import tilewright as tw
from tests.graph.helpers import Function

# Their results are not a function of their arguments' values, or not dense.
UNDEFINED = (
    "empty", "new_empty", "rand", "normal", "uniform", "bernoulli", "multinomial", "cauchy", "exponential", "geometric",
    "log_normal", "resize", "jiterator", "sparse", "to_sparse", "pca_lowrank", "svd_lowrank",
    "torch.ops.aten._efficient", "torch.ops.aten._flash", "as_strided.partial_views",
)  # fmt: skip
RANDOM = ("dropout", "rrelu", "fractional_max_pool", "multi_head_attention")
# What is left to LAPACK, FFT and special-function libraries, and what is complex.
LIBRARY = (
    "linalg.", "fft.", "special.", "cholesky", "lu", "qr", "svd", "geqrf", "ormqr", "pinverse", "logdet", "matrix_exp",
    "triangular_solve", "norm.nuc", "stft", "polygamma", "igamma", "mvlgamma", "complex", "polar", "cdouble", "cfloat",
    "chalf", "view_as_complex",
)  # fmt: skip
TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-7}


def operators():
    sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))  # Only imported.
    from torch.testing._internal.common_methods_invocations import op_db

    named = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
    skipped = UNDEFINED + LIBRARY
    return {
        name: op for name, op in named.items() if not name.startswith(skipped) and not any(x in name for x in RANDOM)
    }


def as_module(op, samples):
    """A module that runs all the samples, and its inputs."""
    flat = [pytree.tree_flatten((s.input, s.args, s.kwargs), lambda x: isinstance(x, torch.Size)) for s in samples]

    def forward(*given):
        tensors = iter(given)
        filled = ([next(tensors) if torch.is_tensor(x) else x for x in leaves] for leaves, _ in flat)
        calls = (pytree.tree_unflatten(leaves, spec) for leaves, (_, spec) in zip(filled, flat, strict=True))
        return [op(x, *args, **kwargs) for x, args, kwargs in calls]

    return Function(forward), [x.detach() for leaves, _ in flat for x in leaves if torch.is_tensor(x)]


def are_close(got, want):
    def is_close(a, b):
        if not torch.is_tensor(b):
            return a == b
        tolerance = TOLERANCE.get(a.dtype, 2e-4) * a.is_floating_point()
        return a.shape == b.shape and torch.allclose(a, b.to(a.dtype), tolerance, tolerance, equal_nan=True)

    return all(is_close(*pair) for pair in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True))


def status(op, dtype, target, count):
    """Eager rounds more often than an engine does, so agreeing with float64 is right too."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cuda" if target.startswith("cuda") else "cpu", dtype))
    module, inputs = as_module(op, samples[:: -max(len(samples) // count, 1)][:count])
    want = module(*map(torch.clone, inputs))
    try:
        engine = tw.compile_model(module, tuple(map(torch.clone, inputs)), target=target)
    except tw.TilewrightError:
        return "refused"
    got = engine(*map(torch.clone, inputs))
    if not (
        are_close(got, want) or are_close(got, module(*(x.double() if x.is_floating_point() else x for x in inputs)))
    ):
        return "wrong"
    return "fallback" if engine.report().fallbacks else "native"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=4, help="for each operator")
    parser.add_argument("--every", type=int, default=1, help="takes one operator in so many")
    parser.add_argument("--only", nargs="+", help="those with one of these among the parts of their names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    for name, op in list(operators().items())[:: options.every]:
        for dtype in options.dtypes if not options.only or set(options.only) & set(name.split(".")) else ():
            if getattr(torch, dtype) in op.supported_dtypes("cuda" if options.target.startswith("cuda") else "cpu"):
                found = status(op, getattr(torch, dtype), options.target, options.samples)
                print(json.dumps({"name": name, "dtype": dtype, "status": found}), flush=True)


if __name__ == "__main__":
    main()
