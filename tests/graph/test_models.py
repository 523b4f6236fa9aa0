"""Real models against eager PyTorch. `pytest -m slow` runs the pretrained ones other than BERT."""

import pytest
import torch
import transformers

import tilewright as tw
from tests.graph.helpers import check

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def text(prefix=""):
    mask = torch.arange(19) < torch.tensor([[19], [11]])
    return {f"{prefix}input_ids": torch.randint(1000, 20000, (2, 19)), f"{prefix}attention_mask": mask.long()}


def image():
    return {"pixel_values": torch.randn(2, 3, 224, 224)}


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.randint(20000, (1, 7))}


MODELS = {
    "google-bert/bert-base-uncased": ("BertModel", text),
    "google/vit-base-patch16-224": ("ViTForImageClassification", image),
    "microsoft/resnet-50": ("ResNetForImageClassification", image),
    "openai-community/gpt2": ("GPT2LMHeadModel", text),
    "google-t5/t5-small": ("T5ForConditionalGeneration", lambda: text() | text("decoder_")),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", speech),
}
ARCHITECTURES = {
    # With the default of two labels, the errors of four numbers would be compared, which is a matter of luck.
    "google/vit-base-patch16-224": {"num_labels": 1000},
    "microsoft/resnet-50": {"num_labels": 1000},
    "google-t5/t5-small": {},
    "openai/whisper-tiny": {"d_model": 384, "encoder_attention_heads": 6, "decoder_attention_heads": 6},
}


def compiled(model, inputs):
    examples, given = ({name: x.to(DEVICE) for name, x in inputs().items()} for _ in range(2))
    engine = tw.compile_model(model.eval().to(DEVICE), (), examples)
    assert not engine.report().fallbacks
    return engine, given


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if "bert" in n else pytest.mark.slow) for n in MODELS])
def test_a_pretrained_model_equals_eager(name):
    kind, inputs = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name)
    engine, given = compiled(model, inputs)
    with torch.no_grad():
        found, wanted = engine(**given), model(**given)
    assert type(found) is type(wanted) and found.keys() == wanted.keys()
    for key, value in wanted.items():
        if isinstance(value, torch.Tensor):
            check(found[key], value, tolerance=1e-3)
    if "past_key_values" in wanted:
        assert found.past_key_values.get_seq_length() == wanted.past_key_values.get_seq_length()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_in_16_bits_errs_no_more_than_twice_eager(name, dtype):
    kind, inputs = MODELS[name]
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**ARCHITECTURES.get(name, {}))).to(dtype)

    def narrow(values, dtype):
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in values.items()}

    engine, given = compiled(model, lambda: narrow(inputs(), dtype))
    with torch.no_grad():
        found, eager = [engine(**given)[0] for _ in range(3)][-1], model(**given)[0]
        wanted = model.float()(**narrow(given, torch.float32))[0]
    assert (found - wanted).norm() <= 2 * (eager - wanted).norm()
