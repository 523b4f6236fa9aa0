"""The gradients of PyTorch's own samples of its operators, against float64. It prints a line of JSON for each.

    python -m tests.graph.training.samples --target sim --only max_pool2d layer_norm

Importing those samples changes PyTorch's global state, so this runs in a process of its own.
"""

import argparse
import json
import warnings

import torch
from torch.utils import _pytree as pytree

from tests.graph.ops.samples import are_close, as_module, operators
from tilewright.integrations.dynamo import backend


def gradients(function, inputs, wanted):
    inputs = [x.clone().requires_grad_(is_wanted) for x, is_wanted in zip(inputs, wanted, strict=True)]
    results = [x for x in pytree.tree_leaves(function(*inputs)) if torch.is_tensor(x) and x.requires_grad]
    leaves, generator = [x for x in inputs if x.requires_grad], torch.Generator().manual_seed(0)
    weights = [torch.randn(each.shape, generator=generator).to(each) for each in results]
    return torch.autograd.grad(results, leaves, weights, materialize_grads=True) if results else ()


def status(op, device, target, count):
    torch.manual_seed(0)
    samples = list(op.sample_inputs(device, torch.float32, requires_grad=True))
    samples = samples[:: -max(len(samples) // count, 1)][:count]
    module, inputs = as_module(op, samples)
    wanted = [
        x.requires_grad for s in samples for x in pytree.tree_leaves((s.input, s.args, s.kwargs)) if torch.is_tensor(x)
    ]
    try:
        want = gradients(module, [x.double() if x.is_floating_point() else x for x in inputs], wanted)
        eager = gradients(module, inputs, wanted)
    except (RuntimeError, NotImplementedError):
        return "undefined"
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = gradients(torch.compile(module, backend=backend, options={"target": target}), inputs, wanted)
    if not (are_close(got, want) or are_close(got, eager)):
        return "wrong"
    reasons = sorted({str(each.message)[:150] for each in caught if "in PyTorch" in str(each.message)})
    return f"fallback: {'; '.join(reasons)}" if reasons else "native"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--every", type=int, default=1, help="takes one operator in so many")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--only", nargs="+", help="those with one of these among the parts of their names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if options.target.startswith("cuda") else "cpu"
    for name, op in list(operators().items())[options.first :: options.every]:
        is_chosen = not options.only or set(options.only) & set(name.split("."))
        if is_chosen and op.supports_autograd and torch.float32 in op.supported_backward_dtypes(device):
            try:
                found = status(op, device, options.target, options.samples)
            except Exception as error:
                found = f"raised {error!r:.300}"
            print(json.dumps({"name": name, "status": found}), flush=True)


if __name__ == "__main__":
    main()
