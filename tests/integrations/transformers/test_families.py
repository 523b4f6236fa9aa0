"""Recurrent models, encoder-decoders and vision-language models, against the same model in PyTorch."""

import copy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import tilewright as tw
from tests.integrations.transformers.test_generate import WITH_LOGITS, assert_same, cache_in, count_calls
from tests.integrations.transformers.tiny_models import VOCABULARY, inputs_for, tiny_model
from tilewright.graph.engine import engine as engine_module
from tilewright.integrations.transformers import cache as cache_module
from tilewright.integrations.transformers.functional import Functional

pytestmark = pytest.mark.filterwarnings("error:.*runs in PyTorch")
slow = pytest.mark.slow
CACHE = "cache" if "cache" in transformers.LlamaForCausalLM.forward.__annotations__ else "past_key_values"
OTHERS = "qwen3_next mamba mamba2 bamba granitemoehybrid lfm2 falcon_h1 jamba whisper bart olmo_hybrid"
WITH_TOWERS = "idefics3 llava gemma3 qwen2_5_vl qwen3_vl qwen3_5"


def pair_of(kind, **changes):
    eager = tiny_model(kind, **changes)
    return tw.accelerate(copy.deepcopy(eager), target="cpu"), eager


def kernels_of(model):
    reports = [engine.report() for engine in tw.engines(model)]
    assert not any(report.fallbacks for report in reports)
    return {call.name for report in reports for call in report.kernels}


@pytest.fixture(scope="module")
def hybrid():
    return pair_of("qwen3_5_text")


@pytest.mark.parametrize("kind", ["t5", *(pytest.param(x, marks=slow) for x in f"{OTHERS} {WITH_TOWERS}".split())])
def test_a_family_is_compiled_whole_and_only_its_prompt_copies_the_cache(kind, monkeypatch):
    pair, calls = pair_of(kind), count_calls(monkeypatch, Functional, "__call__")
    assert_same(pair, inputs := inputs_for(pair[1], 41, 19))
    assert len(calls) == 1 and kernels_of(pair[0])
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=9) for model in pair))
    traces = count_calls(monkeypatch, engine_module, "capture")
    assert_same(pair, inputs_for(pair[1], 23, 37, 20))
    assert not traces


@slow
@pytest.mark.skipif("qwen4_text" not in transformers.CONFIG_MAPPING, reason="this transformers has no such cache")
def test_a_cache_of_compressed_keys_is_served():
    """For the first 19 steps, its sparse attention selects from fewer keys than it may."""
    sizes = {"index_topk": 40, "index_head_dim": 8, "index_n_heads": 2}
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
    others = {"head_dim": 4, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "num_hidden_layers": 1}
    pair = pair_of("deepseek_v32", **sizes, **latent, **others)
    assert_same(pair, inputs_for(pair[1], 21, 18), max_new_tokens=24)
    assert kernels_of(pair[0])


def test_a_hybrid_updates_its_states_in_place(hybrid):
    assert_same(hybrid, inputs_for(hybrid[1], 41, 19))
    assert {"chunk_inverse", "chunk_scan", "delta_scan", "convolution_step"} <= kernels_of(hybrid[0])
    step = tw.engines(hybrid[0])[0]._entries.latest.plan
    written = [
        x.views[-2 if "step" in x.spec.factory.__name__ else 5]
        for x in step.launches
        if "tilewright" in str(x.operators)
    ]
    assert len(written) == 2 and {view.block for view in written} <= step.steps.updated


def test_suppressed_tokens_are_looked_up_once_and_give_the_same_scores(hybrid, monkeypatch):
    calls = count_calls(monkeypatch, torch, "isin")
    options = {"suppress_tokens": [*range(3, 60)], "begin_suppress_tokens": [70], "output_scores": True}
    found, expected = assert_same(hybrid, inputs_for(hybrid[1], 9, 4), max_new_tokens=9, **options)
    torch.testing.assert_close(found.scores, expected.scores, rtol=1e-4, atol=1e-4)
    assert len(calls) <= 2 * 9 + 2 * 2 + 1  # PyTorch's steps, our first two, and the mask.


def test_beams_reorder_recurrent_states(hybrid):
    assert_same(hybrid, inputs_for(hybrid[1], 9), num_beams=2)


def test_returned_states_belong_to_the_caller_and_can_be_continued(hybrid):
    outputs = assert_same(hybrid, inputs_for(hybrid[1], 9, 9))
    assert_same(hybrid, inputs_for(hybrid[1], 20, 7))
    longer = torch.cat([outputs[0].sequences, inputs_for(hybrid[1], 3, 3)["input_ids"]], dim=1)
    options = {"attention_mask": torch.ones_like(longer), "max_new_tokens": 3, **WITH_LOGITS}
    logits = [
        m.generate(longer, **{CACHE: cache_in(x)}, **options).logits for m, x in zip(hybrid, outputs, strict=True)
    ]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@slow
def test_a_hybrid_goes_on_after_keys_are_evicted(hybrid):
    tokens, logits = inputs_for(hybrid[1], 9, 9)["input_ids"], []
    for model in hybrid:
        with torch.no_grad():
            cache = cache_in(model(tokens, use_cache=True))
            layer = cache.layers[1]
            layer.keys, layer.values = layer.keys[:, :, 3:], layer.values[:, :, 3:]
            logits.append([model(tokens[:, k : k + 1], **{CACHE: cache}).logits for k in range(2)])
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@slow
def test_a_hybrid_scores_a_text_with_our_kernels():
    pair = pair_of("mamba2")
    with torch.no_grad():
        inputs = inputs_for(pair[1], 40, 9)
        torch.testing.assert_close(*(model(**inputs).logits for model in pair), rtol=1e-4, atol=1e-4)
    assert "chunk_scan" in kernels_of(pair[0])


@slow
@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_beams_of_an_encoder_decoder(kind):
    pair = pair_of(kind)
    inputs = inputs_for(pair[1], 9, 4)
    assert torch.equal(*(model.generate(**inputs, num_beams=3, max_new_tokens=6) for model in pair))


@pytest.mark.parametrize("kind", ["dynamic", pytest.param("longrope", marks=slow)])
@pytest.mark.slow
def test_rotary_frequencies_follow_the_length_within_a_text_and_between_texts(kind, monkeypatch):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 12, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    longest = 12 if kind == "dynamic" else 48
    pair = pair_of("llama", rope_parameters=rope, max_position_embeddings=longest, num_hidden_layers=1)
    calls = count_calls(monkeypatch, Functional, "__call__")
    for length in (8, 14, 30, 3):
        assert_same(pair, inputs_for(pair[1], length), max_new_tokens=9)
    assert not calls


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=slow), "mistral"])
@pytest.mark.slow
def test_drafts_are_checked_in_place_and_taken_back(kind, monkeypatch):
    pair = pair_of(kind, num_hidden_layers=1, **({"sliding_window": 7} if kind == "mistral" else {}))
    assistant, calls = tiny_model(kind, num_hidden_layers=1), count_calls(monkeypatch, Functional, "__call__")
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    for options in ({"assistant_model": assistant}, {"prompt_lookup_num_tokens": 3}):
        assert_same(pair, {"input_ids": torch.tensor([[5, 6, 7] * 7])}, max_new_tokens=20, **options)
    assert not calls


@slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "t5"])
def test_prompt_lookup_with_other_caches(kind):
    if kind != "t5" and not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this release cannot take recurrent states back")
    assert_same(
        pair_of(kind), {"input_ids": torch.tensor([[5, 6, 7] * 4])}, max_new_tokens=9, prompt_lookup_num_tokens=2
    )


@slow
@pytest.mark.skipif(not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="it takes no states back")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2"])
def test_a_short_draft_leaves_the_chunked_recurrence_no_token(kind):
    assistant = tiny_model("llama", num_hidden_layers=1)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    assert_same(pair_of(kind), {"input_ids": torch.tensor([[5, 6, 7, 8, 9]])}, assistant_model=assistant)


@slow
def test_an_assistant_is_accelerated_too():
    window = 7 if CACHE == "cache" else None  # Older releases fail on an assistant that has one.
    pair, assistants = (pair_of("mistral", sliding_window=window, num_hidden_layers=count) for count in (2, 1))
    prompt, texts = torch.tensor([[5, 6, 7, 8]]), []
    for model, assistant in zip(pair, assistants, strict=True):
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
        texts.append(model.generate(prompt, assistant_model=assistant, max_new_tokens=25))
    assert torch.equal(*texts) and len(tw.engines(assistants[0])) == 1


@slow
@pytest.mark.parametrize(("kind", "engines"), [("falcon", ["StepEngine"]), ("doge", ["_FunctionalEngine"])])
def test_a_cache_that_the_configuration_does_not_describe(kind, engines):
    pair = pair_of(kind)
    assert_same(pair, inputs_for(pair[1], 9, 4))
    assert [type(each).__name__ for each in tw.engines(pair[0])] == engines


@slow
@pytest.mark.parametrize(
    ("kind", "changes"), [("gemma3_text", {"use_bidirectional_attention": True}), ("moonshine", {})]
)
def test_attention_that_its_mask_agrees_with_is_compiled_whole(kind, changes):
    """Both call `sdpa` with `is_causal` off: one is bidirectional, and the other leaves that to its mask."""
    eager = tiny_model(kind, **changes).get_decoder()
    pair = tw.accelerate(copy.deepcopy(eager), target="cpu"), eager
    tokens = torch.randint(3, VOCABULARY, (2, 9))
    with torch.no_grad():
        torch.testing.assert_close(*(model(tokens, use_cache=False)[0] for model in pair), rtol=1e-4, atol=1e-4)


class Wrapper(transformers.PreTrainedModel):
    def __init__(self, inner):
        super().__init__(transformers.PretrainedConfig())
        self.inner = inner

    def generate(self, **options):
        return self.inner.generate(**options)


@slow
@pytest.mark.parametrize("kind", ["blip-2", "llava"])
def test_a_generate_that_hands_the_loop_to_a_submodule_is_compiled(kind):
    eager = Wrapper(tiny_model(kind)).eval() if kind == "llava" else tiny_model(kind, num_query_tokens=16)
    pair = tw.accelerate(copy.deepcopy(eager), target="cpu"), eager
    assert_same(pair, inputs_for(getattr(eager, "inner", eager), 21, 19))
    assert {type(x).__name__ for x in tw.engines(pair[0])} == {"_TowerEngine", "_FunctionalEngine", "StepEngine"}


def test_a_recurrence_that_would_be_unrolled_runs_in_pytorch():
    pair = pair_of("rwkv")
    with pytest.warns(UserWarning, match="keeps its state in none"):
        assert_same(pair, inputs_for(pair[1], 4))


@slow
def test_a_static_cache_of_the_callers_is_filled():
    pair = pair_of("mistral", sliding_window=8)
    caches, inputs = [transformers.StaticCache(pair[1].config, 24) for _ in pair], inputs_for(pair[1], 5, 3)
    texts = [m.generate(**inputs, max_new_tokens=8, **{CACHE: x}) for m, x in zip(pair, caches, strict=True)]
    assert torch.equal(*texts) and caches[0].get_seq_length() == caches[1].get_seq_length()
    torch.testing.assert_close(*(cache.layers[1].values for cache in caches), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ["__init__", "load", "aim", "publish", "release"])
def test_running_out_of_memory_leaves_the_model_usable(hybrid, monkeypatch, method):
    def fail(*args):
        raise torch.OutOfMemoryError("out of memory")

    kept = assert_same(hybrid, inputs_for(hybrid[1], 5, 4, 3))
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(cache_module.Store, method, fail)
        hybrid[0].generate(**inputs_for(hybrid[1], 9, 4), max_new_tokens=3)
    assert vars(hybrid[0])["forward"].decoder._store is None
    assert_same(hybrid, inputs_for(hybrid[1], 9, 4))
    torch.testing.assert_close(*(cache_in(x).layers[0].recurrent_states for x in kept), rtol=1e-4, atol=1e-4)


def test_the_cache_is_given_back_when_the_cpus_memory_runs_out(hybrid, monkeypatch):
    monkeypatch.setattr(cache_module.Store, "aim", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate"):
        hybrid[0].generate(**inputs_for(hybrid[1], 9, 4), max_new_tokens=3)
    assert vars(hybrid[0])["forward"].decoder._store is None


def test_a_pipeline_is_accelerated(hybrid):
    words = Tokenizer(models.WordLevel({f"w{k}": k for k in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    pipe = transformers.pipeline("text-generation", copy.deepcopy(hybrid[1]), tokenizer=tokenizer, device="cpu")
    texts, options = ["w5 w6 w7 w8 w9 w10", "w9 w8"], {"max_new_tokens": 4, "do_sample": False, "batch_size": 2}
    expected = pipe(texts, **options)
    assert tw.accelerate(pipe, target="cpu") is pipe and pipe(texts, **options) == expected
    assert "delta_scan" in kernels_of(pipe)


def _speech(processor):
    time = torch.arange(48000) / 16000
    sound = torch.sin(1500 * time * (1 + time)) * torch.sin(9 * time) + 0.05 * torch.randn(48000)
    return processor(sound.numpy(), sampling_rate=16000, return_tensors="pt")


def _question(processor):
    texts = ["Translate to German: The house is wonderful.", "What is the capital of France?"]
    return processor(texts, padding=True, return_tensors="pt")


def _picture(tokenizer):
    """As its processor would put it, which needs torchvision."""
    image = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    pixels = -torch.ones(1, 1, 3, 512, 512)
    pixels[:, :, 0, 128:384, 128:384] = 1
    text = f"<|im_start|>User:{image}What is in this picture?<end_of_utterance>\nAssistant:"
    return {**tokenizer(text, return_tensors="pt"), "pixel_values": pixels}


@slow
@pytest.mark.parametrize(
    ("name", "head", "reader", "inputs"),
    [
        ("openai/whisper-tiny", "SpeechSeq2Seq", "FeatureExtractor", _speech),
        ("google/flan-t5-small", "Seq2SeqLM", "Tokenizer", _question),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "ImageTextToText", "Tokenizer", _picture),
    ],
    ids=["whisper", "flan-t5", "smolvlm"],
)
def test_pretrained_models_give_the_same_tokens(name, head, reader, inputs):
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=torch.float32)
    given = inputs(getattr(transformers, f"Auto{reader}").from_pretrained(name))
    expected = model.generate(**given, max_new_tokens=12, min_new_tokens=6)
    assert torch.equal(
        tw.accelerate(model, target="cpu").generate(**given, max_new_tokens=12, min_new_tokens=6), expected
    )
    assert "attention" in kernels_of(model) and vars(model)["forward"].decoder.engine.has_run
