"""What each of two ranks checks. `test_tensor_parallel.py` starts it with torchrun."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import tilewright as tw


def check_module(mesh):
    whole = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24), nn.Linear(24, 10)).eval()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(), "3": ColwiseParallel(output_layouts=Replicate())}
    sharded, x = parallelize_module(copy.deepcopy(whole), mesh, plan), torch.randn(5, 24)
    engine = tw.compile_model(sharded, (x,), target="cpu")
    torch.testing.assert_close(engine(x), whole(x))
    assert engine.report().kernels and not engine.report().fallbacks
    for module in (whole, sharded):
        module[0].weight.mul_(2)
    torch.testing.assert_close(engine(x), whole(x))


def check_generate(mesh):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    whole = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=97, initializer_range=0.2)).eval()
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    sharded, prompt = copy.deepcopy(whole), torch.randint(3, 97, (1, 7))
    parallelize_module(sharded.model.layers[0], mesh, plan)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    found, expected = (
        tw.accelerate(sharded, target="cpu").generate(prompt, **options),
        whole.generate(prompt, **options),
    )
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    [engine] = tw.engines(sharded)
    assert not engine.report().fallbacks and "attention" in [call.name for call in engine.report().kernels]


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*runs in PyTorch")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    with torch.no_grad():
        for check in (check_module, check_generate):
            check(init_device_mesh("cpu", (2,)))
    print(f"rank {dist.get_rank()} passed")
    dist.destroy_process_group()
