"""Mixtures of experts, as whole models of transformers."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw
from tests.graph.helpers import build, check
from tests.integrations.transformers.tiny_models import inputs_for, tiny_model
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import ExternStep

pytestmark = pytest.mark.filterwarnings("error:.*in PyTorch")

_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_DEEPSEEK = _LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_shared_experts": 1}
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
FAMILIES = {
    "qwen3_moe": {"norm_topk_prob": True},
    "gpt_oss": {"sliding_window": 6},
    "deepseek_v3": _DEEPSEEK | _GROUPS,
    "deepseek_v2": _DEEPSEEK | _GROUPS | {"topk_method": "group_limited_greedy", "q_lora_rank": None},
    "mixtral": {},
    "granitemoe": {},
    "qwen2_moe": {},
    "olmoe": {},
}
QUICK = ("gpt_oss",)
GREEDY = {"do_sample": False, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}


def launches(engine):
    return [call.name for call in engine.report().kernels]


@pytest.fixture
def plans(monkeypatch):
    """All that are built during the test. None may leave anything to PyTorch."""
    found, build_for = [], Plan.build_for
    monkeypatch.setattr(Plan, "build_for", lambda plan, sizes: (found.append(plan), build_for(plan, sizes))[1])
    yield found
    steps = [step for plan in found for step in plan.steps.run if isinstance(step, ExternStep)]
    assert found and not [step.node.name for step in steps if step.node.reason]


def kernels_of(plans):
    return {each.spec.factory.__name__ for plan in plans for each in plan.launches}


@pytest.mark.parametrize("kind", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in FAMILIES])
@pytest.mark.parametrize("lengths", [(11, 7), pytest.param((9,), marks=pytest.mark.slow)])
def test_generate_gives_the_tokens_of_eager(kind, lengths, default_target, plans):
    target, device = default_target
    model = tiny_model(kind, **FAMILIES[kind]).to(device)
    inputs = {name: each.to(device) for name, each in inputs_for(model, *lengths).items()}
    want, settings = model.generate(**inputs, **GREEDY), model.get_experts_implementation()
    got = tw.accelerate(model, target=target).generate(**inputs, **GREEDY)
    assert torch.equal(got.sequences, want.sequences)
    check(torch.stack(got.logits), torch.stack(want.logits))
    assert "expert_gemm_kernel" in kernels_of(plans) and model.get_experts_implementation() == settings
    for plan in plans:  # No scores are stored, whether there are sinks and windows or a latent cache.
        assert sum(each.spec.factory.__name__.endswith("attention_kernel") for each in plan.launches) in (0, 2)
    assert any(each.endswith("attention_kernel") for each in kernels_of(plans))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_routing_one_token_is_a_gemv_and_one_more_launch(kind):
    block, x = tiny_model(kind, **FAMILIES[kind]).model.layers[0].mlp, torch.randn(1, 1, 32)
    block.forward = lambda x, whole=block.forward: next(iter(whole(x)))
    engine = build(block, (torch.randn(1, 1, 32),), "cpu", "cpu")
    check(engine(x), block(x))
    assert launches(engine) == ["gemm", "topk", "expert_gemm", "expert_gemm", "pointwise"]


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("batched_mm", torch.float32), pytest.param("grouped_mm", torch.bfloat16, marks=pytest.mark.slow)],
)
def test_torch_compile_lowers_the_functions_of_transformers(implementation, dtype, default_target, plans):
    (target, device), model = default_target, tiny_model("gpt_oss")
    model.set_experts_implementation(implementation)
    experts = model.model.layers[0].mlp.experts.to(device, dtype)
    compiled = torch.compile(experts, backend="tilewright", options={"target": target}, fullgraph=True, dynamic=True)
    for count in (19, 70):
        x, chosen = torch.randn(count, 32).to(device, dtype), torch.rand(count, 4, device=device).topk(2)
        with torch.no_grad():
            args = x, chosen.indices, chosen.values.to(dtype)
            check(compiled(*args), experts(*args), dtype)
    assert "expert_gemm_kernel" in kernels_of(plans)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_a_block_trains(dtype, default_target, request):
    (target, device), model = default_target, tiny_model("qwen3_moe", **FAMILIES["qwen3_moe"])
    if dtype != torch.bfloat16 and not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.skip("this version of transformers reads values in that dtype's backward")
    plans = request.getfixturevalue("plans")
    block = model.model.layers[0].mlp.to(device, dtype).train()
    x, gradient = torch.randn(2, 2, 21, 32).to(device, dtype)
    results = []
    for each in (block, tw.accelerate(copy.deepcopy(block), target=target)):
        leaves = [x.clone().requires_grad_(), *each.parameters()]
        y = each(leaves[0])
        results.append([y, *torch.autograd.grad(y, leaves, gradient)])
    for want, got in zip(*results, strict=True):
        check(got, want, dtype)
    assert "weight_gradient_kernel" in kernels_of(plans)


@pytest.mark.slow
def test_granite_gives_the_tokens_of_eager(plans):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True)
    except OSError:
        pytest.skip(f"{name} has not been downloaded")
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    want = model.generate(**inputs, do_sample=False, max_new_tokens=24)
    assert torch.equal(tw.accelerate(model, target="cpu").generate(**inputs, do_sample=False, max_new_tokens=24), want)
    assert "expert_gemm_kernel" in kernels_of(plans)
