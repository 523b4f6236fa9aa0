"""`generate()` on small models with random weights, against the same model in PyTorch."""

import copy
import sys
import threading
import warnings

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw
from tilewright.graph.engine import engine as engine_module
from tilewright.integrations.transformers import decoder

pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")

VOCABULARY = 97
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
COMMON = {
    "vocab_size": VOCABULARY,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, **COMMON, num_hidden_layers=2, max_position_embeddings=128),
    "mistral": lambda: transformers.MistralConfig(
        **SIZES, **COMMON, num_hidden_layers=1, max_position_embeddings=128, sliding_window=5
    ),
    "qwen2": lambda: transformers.Qwen2Config(
        **SIZES,
        **COMMON,
        num_hidden_layers=2,
        max_position_embeddings=128,
        use_sliding_window=True,
        sliding_window=6,
        max_window_layers=1,
    ),
    "gpt2": lambda: transformers.GPT2Config(**COMMON, n_embd=32, n_head=4, n_layer=1, n_positions=128),
}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def pair_of(config, **options):
    torch.manual_seed(0)
    eager = AutoModelForCausalLM.from_config(config).eval()
    return tw.accelerate(copy.deepcopy(eager), target="cpu", **options), eager


@pytest.fixture(scope="module")
def llama():
    return pair_of(CONFIGS["llama"]())


def prompt(*lengths):
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask.long()}


def cache_in(output):
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


def assert_same(pair, inputs, **options):
    outputs = []
    for model in pair:
        torch.manual_seed(1)
        outputs.append(model.generate(**inputs, **{"max_new_tokens": 6, **WITH_LOGITS, **options}))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-4, atol=1e-4)
    return outputs


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


@pytest.mark.parametrize("family", CONFIGS)
def test_a_padded_batch_gets_the_same_tokens_and_logits(family):
    pair = pair_of(CONFIGS[family]())
    assert_same(pair, prompt(9, 3))
    assert_same(pair, prompt(2, 41))
    [engine] = tw.engines(pair[0])
    assert engine.report().kernels and not engine.report().fallbacks


def test_a_new_prompt_or_output_length_compiles_nothing(llama, monkeypatch):
    assert_same(llama, prompt(1), max_new_tokens=1)
    plans, steps = count_calls(monkeypatch, engine_module, "make_plan"), []
    runs = count_calls(monkeypatch, decoder.Step, "__call__")
    for length, new in [(100, 3), (2, 20), (64, 2), (65, 2)]:
        assert_same(llama, prompt(length), max_new_tokens=new)
        steps.append(-(-length // 64) + new - 1)
    assert not plans and len(runs) == sum(steps)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_new_batch_size_or_a_longer_cache_is_not_traced_again(family, monkeypatch):
    pair = pair_of(CONFIGS[family]())
    assert_same(pair, prompt(9, 3)), assert_same(pair, prompt(4))
    traces = count_calls(monkeypatch, engine_module, "capture")
    for lengths in [(5, 2, 7), (3,) * 20, (140, 9), (130,)]:
        assert_same(pair, prompt(*lengths), max_new_tokens=3)
    assert not traces


def test_prompts_are_cut_into_long_chunks_and_then_short_ones():
    assert decoder._chunks(3700, (2048, 512)) == [2048, 2048]
    assert decoder._chunks(2561, (2048, 512)) == [2048, 512, 1]


def test_a_texts_capacity_does_not_depend_on_the_texts_before_it(monkeypatch):
    """On a GPU the capacity picks attention's schedule, and so the bits."""
    monkeypatch.setattr(decoder, "FIRST_CACHE_TOKENS", 32)
    monkeypatch.setattr(decoder, "SMALLEST_CAPACITY", 32)
    made, store, pair = [], decoder.Store, pair_of(CONFIGS["llama"]())
    monkeypatch.setattr(decoder, "Store", lambda *args: made.append(args[3]) or store(*args))
    for length in (9, 12, 70, 9, 20):
        assert_same(pair, prompt(length, 5), max_new_tokens=2)
    assert made == [32, 128, 32]


def test_the_cache_grows_when_a_text_outgrows_it():
    assert_same(pair_of(CONFIGS["mistral"]()), prompt(126), max_new_tokens=5)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.3, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(40)), "max_new_tokens": 30},
        {"num_beams": 2},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_are_served(llama, options):
    assert_same(llama, prompt(9), **options)


def test_a_guess_at_the_next_token_is_checked(llama):
    class Meddler(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            input_ids[:, -1] = 5
            return torch.zeros(len(input_ids), dtype=torch.bool)

    assert_same(llama, prompt(9), stopping_criteria=[Meddler()])


def test_a_streamer_gets_each_token(llama):
    class Collector(list):
        put = list.append

        def end(self):
            self.append(torch.tensor([]))

    streamed = Collector()
    text = llama[0].generate(**prompt(4), max_new_tokens=5, streamer=streamed)
    assert [each.numel() for each in streamed] == [4, 1, 1, 1, 1, 1, 0]
    assert torch.cat([each.flatten() for each in streamed[:-1]]).tolist() == text[0].tolist()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_returned_cache_belongs_to_the_caller_and_can_be_continued(family, llama):
    pair = llama if family == "llama" else pair_of(CONFIGS[family]())
    outputs = assert_same(pair, prompt(9))
    assert_same(pair, prompt(20))
    for found, expected in zip(*(cache_in(each).layers for each in outputs), strict=True):
        torch.testing.assert_close((found.keys, found.values), (expected.keys, expected.values), rtol=1e-4, atol=1e-4)
    longer = torch.cat([outputs[0].sequences, prompt(3)["input_ids"]], dim=1)
    found, expected = (
        model.generate(longer, past_key_values=cache_in(output), max_new_tokens=3, **WITH_LOGITS).logits
        for model, output in zip(pair, outputs, strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_loop_of_the_callers_own_is_served(llama):
    inputs, logits = prompt(5)["input_ids"], []
    for model in llama:
        with torch.no_grad():
            first = model(inputs, use_cache=True)
            logits.append((first.logits, model(inputs[:, :1], past_key_values=cache_in(first)).logits))
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_a_mask_of_floats_is_served(llama):
    inputs = prompt(5, 2)
    inputs |= {"attention_mask": inputs["attention_mask"].float(), "logits_to_keep": 1}
    with torch.no_grad():
        logits = [model(**inputs, past_key_values=transformers.DynamicCache()).logits for model in llama]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_a_model_that_finds_its_own_positions_is_left_to_do_so():
    config = transformers.OPTConfig(**COMMON, hidden_size=32, num_attention_heads=4, num_hidden_layers=1, init_std=0.2)
    inputs = prompt(5, 2)
    with torch.no_grad():
        outputs = [m(**inputs, past_key_values=transformers.DynamicCache(), logits_to_keep=1) for m in pair_of(config)]
    torch.testing.assert_close(*(each.logits for each in outputs))


@pytest.mark.parametrize("by", ["callback", "hook", "method"])
@pytest.mark.slow
def test_a_change_in_the_middle_of_a_generation_is_followed(by):
    pair, inputs, logits = pair_of(CONFIGS["mistral"]()), prompt(3), []
    for model in pair:

        def meddle(text, scores, attention=model.model.layers[0].self_attn):
            attention.scaling = 0.1 if text.shape[1] > 4 else attention.scaling
            return scores

        def hook(*_, steps=[], meddle=meddle):  # noqa: B006
            steps.append(0)
            meddle(torch.empty(1, 2 * len(steps)), None)

        def update(*args, original=model._update_model_kwargs_for_generation, hook=hook, **kwargs):
            hook()
            return original(*args, **kwargs)

        if by == "hook":
            model.register_forward_hook(hook)
        if by == "method":
            model._update_model_kwargs_for_generation = update
        options = {"logits_processor": [meddle]} if by == "callback" else {}
        logits.append(model.generate(**inputs, max_new_tokens=6, **options, **WITH_LOGITS).logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_overflow_in_one_text_does_not_reach_the_next(attention):
    pair = pair_of(CONFIGS["gpt2"]())
    for model in pair:
        model.set_attn_implementation(attention)
        model.transformer.wpe.weight.data[70] = torch.inf
    assert pair[0].generate(**prompt(75, 75), max_new_tokens=1, **WITH_LOGITS).logits[0].isnan().all()
    assert_same(pair, prompt(5, 4))


def test_an_overflow_in_the_padding_of_a_chunk_does_not_reach_its_text():
    pair = pair_of(CONFIGS["mistral"]())
    for model in pair:
        model.set_attn_implementation("eager")
        model.model.embed_tokens.weight.data[0] = torch.inf
    assert_same(pair, prompt(5), max_new_tokens=2)


def test_changes_to_the_weights_and_the_configuration_are_followed():
    pair = pair_of(CONFIGS["mistral"]())
    assert_same(pair, prompt(9))
    for model in pair:
        model.model.layers[0].mlp.up_proj.weight.data.mul_(3)
    assert_same(pair, prompt(9))
    for model in pair:
        model.config.sliding_window = 3
    assert_same(pair, prompt(9))


def test_steps_are_kept_between_generations_until_they_are_discarded(monkeypatch):
    pair = pair_of(CONFIGS["gpt2"]())
    assert_same(pair, prompt(5))
    searches = count_calls(monkeypatch, decoder.StepEngine, "pinned")
    assert_same(pair, prompt(7))
    assert not searches
    (engine := tw.engines(pair[0])[0]).refresh()
    assert_same(pair, prompt(7))
    assert len(searches) == len(engine._entries) == 2


def test_threads_take_turns(llama):
    prompts, found = [prompt(length) for length in (3, 8, 15)], {}

    def work(k):
        found[k] = llama[0].generate(**prompts[k], max_new_tokens=8).tolist()

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert found == {k: llama[1].generate(**each, max_new_tokens=8).tolist() for k, each in enumerate(prompts)}


def assert_falls_back(pair, inputs, reason, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = assert_same(pair, inputs, **options)
    [message] = [str(each.message) for each in caught if "runs in PyTorch" in str(each.message)]
    assert reason in message
    return outputs


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2},
        pytest.param({"output_hidden_states": True}, marks=pytest.mark.slow),
        pytest.param({"use_cache": False}, marks=pytest.mark.slow),
        pytest.param({"is_causal": False}, marks=pytest.mark.slow),
        pytest.param({"guidance_scale": 2.0}, marks=pytest.mark.slow),
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options_are_compiled_too(llama, options):
    assert_same(llama, {"input_ids": torch.tensor([[5, 6, 7, 5, 6, 7, 5]])}, **options)


def test_a_prompt_of_embeddings_is_served(llama):
    assert_same(llama, {"inputs_embeds": torch.randn(1, 4, 32)})


def test_a_hook_and_training_mode_run_in_pytorch():
    pair, seen = pair_of(CONFIGS["gpt2"]()), []
    handle = pair[0].transformer.h[0].register_forward_hook(lambda *_: seen.append(1))
    assert_falls_back(pair, prompt(4), "hook")
    assert len(seen) == 6
    handle.remove()
    assert_falls_back([model.train() for model in pair], prompt(4), "training")


def test_a_model_that_cannot_be_traced_runs_in_pytorch():
    pair = pair_of(CONFIGS["gpt2"]())
    for model in pair:
        norm = model.transformer.ln_f
        norm.forward = lambda x, norm=norm: torch.nn.LayerNorm.forward(norm, x if x.sum() > 0 else -x)
    assert_falls_back(pair, prompt(4), "tensor's values")


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"sliding_window": 3}, {"is_causal": False}], ids=lambda each: next(iter(each)))
def test_attention_that_a_cache_of_fixed_size_would_change_keeps_pytorchs_cache(setting):
    config = CONFIGS["llama"]()
    vars(config).update(setting)
    assert_same(pair_of(config), prompt(6))


@pytest.mark.parametrize("has_mask", [True, False])
def test_attention_that_only_padding_makes_causal_is_not_masked_without_it(has_mask):
    pair, inputs = pair_of(CONFIGS["gpt2"]()), prompt(6, 6)
    inputs |= {"use_cache": False} | ({} if has_mask else {"attention_mask": None})
    for model in pair:
        model.transformer.h[0].attn.is_causal = False
    with torch.no_grad(), pytest.warns(UserWarning, match="causal only if the text is padded"):
        torch.testing.assert_close(*(model(**inputs).logits for model in pair), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tokens", [[[VOCABULARY]], [[3] * 129]], ids=["unknown token", "too long"])
def test_bad_input_raises_pytorchs_own_error(tokens):
    with pytest.warns(UserWarning, match="runs in PyTorch"), pytest.raises(IndexError):
        pair_of(CONFIGS["gpt2"]())[0].generate(torch.tensor(tokens), max_new_tokens=1)


def test_a_copy_is_accelerated_too_and_deleting_forward_undoes_it(llama):
    twin = copy.deepcopy(llama[0])
    assert not tw.engines(twin)
    assert_same((twin, llama[1]), prompt(3))
    assert tw.engines(twin)
    del twin.forward
    assert_same((twin, llama[1]), prompt(3), output_hidden_states=True)
    assert not tw.engines(twin)


def test_sixteen_bits_are_as_close_to_float32_as_twice_eagers_error(target, device):
    if target.startswith("sim"):
        pytest.skip("test_skinny.py runs the kernels on the simulator")
    config = transformers.LlamaConfig(
        **SIZES | {"hidden_size": 256, "intermediate_size": 320},
        **COMMON | {"initializer_range": 0.05},
        num_hidden_layers=1,
        max_position_embeddings=64,
    )
    eager = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if target == "cpu" else torch.float16)
    model = tw.accelerate(copy.deepcopy(eager.eval().to(device)), target=target)
    reply = model.generate(prompt(7)["input_ids"].to(device), max_new_tokens=3, **WITH_LOGITS)
    with torch.no_grad():
        narrow, exact = (each(reply.sequences[:, :-1]).logits[0, 6:] for each in (eager, copy.deepcopy(eager).float()))
    assert (torch.cat(reply.logits) - exact).norm() <= 2 * (narrow - exact).norm()
    names = [call.name for call in tw.engines(model)[0].report().kernels]
    assert names.count("skinny_gemm") == 5 and "skinny_gemm " * 4 in " ".join(names)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_models_give_the_same_greedy_tokens(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    eager = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = tw.accelerate(copy.deepcopy(eager), target="cpu")
    texts = ["The", "The capital of France is", "A compiler turns a program into instructions. " * 9 + "In short,"]
    for batch in (*([text] for text in texts), texts):
        inputs = tokenizer(batch, return_tensors="pt", padding=True)
        found, expected = (each.generate(**inputs, max_new_tokens=16, do_sample=False) for each in (model, eager))
        assert torch.equal(found, expected)
    [engine] = tw.engines(model)
    assert not engine.report().fallbacks


def test_keys_that_a_callback_keeps_survive_the_next_generation(llama):
    inputs, found = prompt(6), []
    for model in llama:
        cache, kept = transformers.DynamicCache(config=model.config), []

        def keep(text, scores, cache=cache, kept=kept, **_):
            kept.append(cache.layers[0].keys)
            return torch.zeros(len(text), dtype=torch.bool)

        model.generate(**inputs, past_key_values=cache, stopping_criteria=[keep], max_new_tokens=3)
        model.generate(inputs["input_ids"].flip(1), max_new_tokens=3)
        found.append(kept)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_hook_on_all_modules_runs_in_pytorch(llama):
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, out: out / 2 if isinstance(module, torch.nn.Linear) else None
    ):
        assert_falls_back(llama, prompt(5), "hook")
    assert_same(llama, prompt(5))


def test_a_registered_attention_function_runs_in_pytorch(monkeypatch):
    registry = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(registry, "wrapped", lambda *args, sdpa=registry["sdpa"], **named: sdpa(*args, **named))
    pair = pair_of(CONFIGS["gpt2"]())
    for model in pair:
        model.set_attn_implementation("wrapped")
    assert_falls_back(pair, prompt(5), "'wrapped'")


def test_continuous_batching_runs_in_pytorch():
    def tokens(model):
        results = model.generate_batch(
            [[5, 6, 7], [9, 10, 11, 12, 13]],
            generation_config=transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
            progress_bar=False,
        )
        return sorted(each.generated_tokens for each in results.values())

    first, second = pair_of(CONFIGS["llama"]())
    with pytest.warns(UserWarning, match="paged"):
        found = tokens(first), tokens(second)
    assert found[0] == found[1] and list(map(len, found[0])) == [4, 4]


def test_a_forward_that_counts_its_steps_counts_them_all():
    pair = pair_of(CONFIGS["gpt2"]())
    for model in pair:
        norm = model.transformer.ln_f
        norm.register_buffer("steps", torch.zeros(()))
        norm.forward = lambda x, norm=norm: torch.nn.LayerNorm.forward(norm, x) * norm.steps.add_(1)
    assert_same(pair, prompt(5), max_new_tokens=3)
    assert pair[0].transformer.ln_f.steps == 3


def test_a_call_with_a_cache_has_gradients(llama):
    tokens = prompt(1)["input_ids"]
    with pytest.warns(UserWarning, match="gradients"):
        losses = [model(tokens, past_key_values=transformers.DynamicCache()).logits.sum() for model in llama]
    torch.testing.assert_close(*(torch.autograd.grad(x, m.lm_head.weight) for x, m in zip(losses, llama, strict=True)))


def test_an_old_transformers_is_left_alone(llama, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.warns(UserWarning, match="5.4 or later"):
        assert "forward" not in vars(tw.accelerate(copy.deepcopy(llama[1])))
