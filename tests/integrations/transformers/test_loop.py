"""Steps that run ahead of the host give what transformers' own loop gives."""

import copy
import inspect
from functools import cache

import pytest
import torch
import transformers

import tilewright as tw
from tests.integrations.transformers.tiny_models import inputs_for, tiny_model
from tilewright.integrations.transformers import decoder, loop

pytestmark = pytest.mark.filterwarnings("error:(?!Qwen2Vision).*runs in PyTorch")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WHOLE = {"return_dict_in_generate": True}


@cache
def pair_of(kind, **changes):
    eager = tiny_model(kind, **changes).to(DEVICE)
    return tw.accelerate(copy.deepcopy(eager)), eager


@pytest.fixture
def calls(monkeypatch):
    """The calls that reach the decoder from the host. The CPU runs as far ahead as a GPU does."""
    monkeypatch.setitem(loop.STEPS_AHEAD, "cpu", loop.STEPS_AHEAD["cuda"])
    found, advance = [], decoder.Decoder.advance

    def noting(self, request):
        output = advance(self, request)
        found.append(request.tokens.shape)
        return output

    monkeypatch.setattr(decoder.Decoder, "advance", noting)
    return found


def tensors_in(output):
    """With those of its cache."""
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, transformers.EncoderDecoderCache):
        return tensors_in(output.self_attention_cache)
    if isinstance(output, transformers.Cache):
        names = "keys", "values", "conv_states", "recurrent_states"
        return tensors_in([getattr(layer, name, None) for layer in output.layers for name in names])
    parts = output.values() if isinstance(output, dict) else output or ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def outputs_of(pair, lengths, make_options=dict, **options):
    """Also compares the next random number."""
    torch.manual_seed(2)
    inputs, found = {name: x.to(DEVICE) for name, x in inputs_for(pair[1], *lengths).items()}, []
    for model in pair:
        torch.manual_seed(1)
        output = model.generate(**inputs, **{"max_new_tokens": 14, **options, **make_options(model=model)})
        found.append((output, torch.rand(1, device=DEVICE)))
    torch.testing.assert_close(*map(tensors_in, found), rtol=1e-4, atol=1e-4)
    return found[0][0]


def no_more(model):
    return {}


def same(pair, lengths=(9, 4, 6), **options):
    return outputs_of(pair, lengths, no_more, **options)


def early_ends(pair, lengths=(9, 4, 6)):
    """Tokens that end the rows at different steps, well before the limit."""
    reply = same(pair, lengths)[:, -14:]
    return [int(row[3 + 2 * number]) for number, row in enumerate(reply)]


class Collector(transformers.TextStreamer):
    __module__ = transformers.TextStreamer.__module__  # So that it counts as one that changes nothing.

    def __init__(self):
        self.heard = []

    def put(self, value):
        self.heard.append(value.tolist())

    def end(self):
        self.heard.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "temperature": 1.3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
        {"output_scores": True, "output_logits": True},
    ],
    ids=lambda options: next(iter(options), "greedy"),
)
@pytest.mark.parametrize("ends_early", [False, True])
def test_tokens_streams_caches_and_the_generator_are_transformers_own(calls, options, ends_early):
    pair, streamers = pair_of("mistral", sliding_window=7), []
    options = options | WHOLE | ({"eos_token_id": early_ends(pair)} if ends_early else {})
    calls.clear()

    def with_streamer(model):
        streamers.append(Collector())
        return {"streamer": streamers[-1]}

    output = outputs_of(pair, (9, 4, 6), with_streamer, **options)
    assert streamers[0].heard == streamers[1].heard and len(calls) == 1
    assert len(options) > 2 or (output.sequences.shape[1] < 9 + 14) == ends_early


@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=["greedy", "sampling"])
def test_the_host_steps_in_only_when_the_cache_must_grow(calls, options):
    same(pair_of("mistral", sliding_window=7), (120, 100), max_new_tokens=20, **WHOLE, **options)
    assert calls == [(2, 120), (2, 1)]


def test_padding_that_is_no_token_is_never_looked_up(calls):
    pair = pair_of("mistral", sliding_window=7)
    same(pair, (5,), eos_token_id=early_ends(pair, (5,)), pad_token_id=1000)


def test_a_callback_may_stop_the_text_and_call_the_model(calls):
    name = (
        "cache"
        if "cache" in inspect.signature(transformers.MistralForCausalLM.forward).parameters
        else "past_key_values"
    )

    def meddling(model):
        def stop(text, scores, **kwargs):
            if text.shape[1] in (10, 13):
                cache = {name: transformers.DynamicCache(config=model.config)}
                model(text[:, :3], use_cache=True, logits_to_keep=1, position_ids=text[:, :3] * 0, **cache)
            return torch.arange(len(text), device=text.device) + 14 < text.shape[1]

        return {"stopping_criteria": [stop]}

    output = outputs_of(pair_of("mistral", sliding_window=7), (9, 4, 6), meddling, **WHOLE)
    assert output.sequences.shape[1] == 17


@pytest.mark.parametrize(
    "kind",
    [
        "lfm2",
        "t5",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3_5_text", "mamba2", "qwen2_vl", "gemma3", "gpt2")),
    ],
)
@pytest.mark.filterwarnings("ignore:Qwen2Vision")
@pytest.mark.slow
def test_other_families_run_ahead_too(calls, kind):
    pair, lengths = pair_of(kind), (20, 18)
    ends = early_ends(pair, lengths)
    assert len(calls) == 1
    for options in ({}, WHOLE, WHOLE | {"do_sample": True}):
        calls.clear()
        same(pair, lengths, eos_token_id=ends, **options)
        assert len(calls) <= 1


@pytest.mark.slow
def test_whisper_runs_ahead(calls):
    same(pair_of("whisper"), (1, 1), suppress_tokens=[5, 6])
    assert len(calls) == 1
