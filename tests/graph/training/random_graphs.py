"""The gradients of the random graphs, against float64.

python -m tests.graph.training.random_graphs 0:200 --target sim
"""

import copy
import warnings
from functools import partial

import torch

from tests.graph.random_graphs import RandomGraph, RandomProjections, main
from tilewright.integrations.dynamo import backend


def gradients(function, module, inputs, seed):
    """Every third seed leaves the first result out of the loss."""
    inputs, generator = [x.clone().requires_grad_() for x in inputs], torch.Generator().manual_seed(seed)
    results = [each for each in function(*inputs) if each.requires_grad]
    results = results[seed % 3 == 0 and len(results) > 1 :]
    weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in results]
    found = torch.autograd.grad(results, [*inputs, *module.parameters()], weights, allow_unused=True) if results else ()
    return [None if each is None else each.cpu().double() for each in found]


def check_gradients(seed, target, device="cpu", kind=RandomGraph):
    """A gradient errs by at most twice eager's error, or by a few roundings. Odd seeds have symbolic sizes."""
    graph = kind(seed).to(kind(seed).dtype).requires_grad_()
    inputs, wide = [x.to(graph.dtype) for x in graph.inputs], copy.deepcopy(graph).double()
    wanted, eager = gradients(wide, wide, [x.double() for x in inputs], seed), gradients(graph, graph, inputs, seed)
    torch.compiler.reset()
    compiled = torch.compile(graph.to(device), backend=backend, options={"target": target}, dynamic=bool(seed % 2))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*runs in PyTorch")
            found = gradients(compiled, graph, [x.to(device) for x in inputs], seed)
        largest = max((each.nan_to_num().norm() for each in wanted if each is not None), default=0)
        for got, same, want in zip(found, eager, wanted, strict=True):
            if want is None:
                assert got is None or not got.any()
            elif want.isfinite().all() and same.isfinite().all():
                rounding = max(4 * torch.finfo(graph.dtype).eps, 2e-5) * max(want.norm(), 0.1 * largest, 0.1)
                assert (got - want).norm() <= max(2 * (same - want).norm(), rounding)
    except Exception as error:
        error.add_note(f"seed {seed} on {target}:\n{graph}")
        raise


if __name__ == "__main__":
    main(__doc__, {"plain": check_gradients, "projections": partial(check_gradients, kind=RandomProjections)})
