"""What each of two ranks checks. `test_training.py` starts it with torchrun."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tilewright as tw
from tilewright.graph.training.halves import Half
from tilewright.integrations.dynamo import backend


class Layers(nn.Sequential):
    def forward(self, x):  # Dynamo would skip that of one of PyTorch's own classes.
        for layer in self:
            x = layer(x)
        return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(600), nn.Linear(600, 600)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


def sharded(module, mesh, prepare=lambda each: each):
    for each in module:
        fully_shard(prepare(each), mesh=mesh)
    return fully_shard(module, mesh=mesh)


def check(wrap):
    """Three steps on this rank's half of each batch end where PyTorch's on the whole batches do."""
    torch.manual_seed(0)
    torch.compiler.reset()
    whole, ran, call = Layers(Block(), Block()), set(), Half.__call__
    Half.__call__ = lambda half, arguments: ran.add(half) or call(half, arguments)
    module = copy.deepcopy(whole)
    parallel = wrap(module)
    optimisers = [torch.optim.SGD(each.parameters(), 0.5) for each in (module, whole)]
    for x in torch.randn(3, 2, 5, 600):
        for function, batch, optimiser in zip((parallel, whole), (x[dist.get_rank()], x), optimisers, strict=True):
            optimiser.zero_grad()
            function(batch).square().mean().backward()
            optimiser.step()
        with torch.no_grad():
            torch.testing.assert_close(parallel.eval()(x[0]), whole(x[0]), rtol=1e-4, atol=1e-4)
        parallel.train()
    found = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in module.parameters()]
    torch.testing.assert_close(found, list(whole.parameters()))
    assert len(ran) >= 2 and all(half.has_run for half in ran)
    Half.__call__ = call


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*runs in PyTorch")
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    check(lambda module: DistributedDataParallel(tw.accelerate(module)))
    check(lambda module: torch.compile(DistributedDataParallel(module, bucket_cap_mb=1), backend=backend))
    check(lambda module: sharded(module, mesh, tw.accelerate))
    check(lambda module: tw.accelerate(sharded(module, mesh)))
    check(lambda module: torch.compile(sharded(module, mesh), backend=backend))
    print(f"rank {dist.get_rank()} passed")
    dist.destroy_process_group()
