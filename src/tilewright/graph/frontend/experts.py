"""What is traced in place of the experts of a transformers model. It is model code, so guards follow what it reads."""

from typing import Any, cast

import torch
from torch import Tensor


def _project(module: Any, name: str, x: Tensor, chosen: Tensor, bias: Tensor | None) -> Tensor:
    if name in getattr(module, "packings", ()):  # The attribute would unpack all the experts.
        packing = module.packings[name]
        codes, scales = module._buffers[f"{name}_codes"], module._buffers[f"{name}_scales"]
        if x.shape[1] != packing.k:
            raise ValueError(f"the experts take rows of {packing.k}, not of {x.shape[1]}")
        if (order := module._buffers[f"{name}_order"]) is not None:
            x = x.gather(1, order[chosen.clamp(0, len(order) - 1)].long() % packing.k)
        found = torch.ops.tilewright.quantized_expert_linear(x, codes, scales, str(packing.format), chosen, bias)
    else:
        weight = getattr(module, name)
        weight = weight.mT if module.is_transposed else weight
        found = torch.ops.tilewright.expert_linear(x.to(weight.dtype), weight, chosen, bias)
    return cast(Tensor, found)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    (tokens, width), k, chosen = hidden_states.shape, top_k_index.shape[-1], top_k_index.reshape(-1)
    x, has_bias = hidden_states[:, None].expand(tokens, k, width).reshape(tokens * k, width), module.has_bias
    if module.has_gate:
        x = _project(module, "gate_up_proj", x, chosen, module.gate_up_proj_bias if has_bias else None)
        x = module._apply_gate(x)
    else:
        x = module.act_fn(_project(module, "up_proj", x, chosen, module.up_proj_bias if has_bias else None))
    x = _project(module, "down_proj", x, chosen, module.down_proj_bias if has_bias else None)
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, chosen.clamp(0, module.num_experts - 1))
    results = x.view(tokens, k, x.shape[1])
    found: Tensor = torch.ops.tilewright.combine_experts(results, top_k_weights, top_k_index, module.num_experts)
    return found.to(hidden_states.dtype)
