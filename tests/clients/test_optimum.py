"""Optimum exports small random models and generates with them, beside transformers."""

import copy
import functools
from importlib.util import find_spec

import pytest

import fusewright.compat.onnxruntime as ort

if not (find_spec("optimum") and find_spec("optimum.onnxruntime")):
    pytest.skip("optimum-onnx is not installed", allow_module_level=True)

import torch
import transformers

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IDS = torch.tensor([[0, 0, 11, 25, 7], [40, 9, 63, 18, 77]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
SOUND = {"input_features": torch.randn(2, 80, 3000, generator=torch.Generator().manual_seed(0))}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, **TOKENS, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config), "ORTModelForCausalLM", TEXT


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        **sizes, **TOKENS, decoder_start_token_id=0, tie_word_embeddings=False
    )
    return transformers.T5ForConditionalGeneration(config), "ORTModelForSeq2SeqLM", TEXT


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{part}_{name}": n for name, n in sizes.items() for part in ("encoder", "decoder")}
    config = transformers.WhisperConfig(
        **sizes, **TOKENS, d_model=32, decoder_start_token_id=1, init_std=0.3
    )
    config.begin_suppress_tokens = None
    return transformers.WhisperForConditionalGeneration(config), "ORTModelForSpeechSeq2Seq", SOUND


@pytest.fixture(scope="module")
def pair(installed, tmp_path_factory):
    from optimum import onnxruntime as optimum
    from optimum.exporters.onnx import onnx_export_from_model

    @functools.cache
    def made(build):
        torch.manual_seed(0)
        theirs, kind, inputs = build()
        folder, loader = tmp_path_factory.mktemp(build.__name__), getattr(optimum, kind)
        task = {"llama": "text", "t5": "text2text"}.get(build.__name__)
        task = f"{task}-generation" if task else "automatic-speech-recognition"
        exported = copy.deepcopy(theirs.eval())  # The exporter changes its settings.
        onnx_export_from_model(exported, folder, task=f"{task}-with-past", do_validation=False)
        return loader.from_pretrained(folder), theirs, inputs

    return made


@pytest.mark.parametrize("binding", [False, True], ids=["run", "io_binding"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("build", [llama, t5, whisper])
def test_generate(pair, build, beams, binding):
    ours, theirs, inputs = pair(build)
    parts = getattr(ours, "parts", [ours])
    for part in parts:
        assert isinstance(part.session, ort.InferenceSession)
        part.use_io_binding = binding
    if build is not llama:
        assert {part.path.stem for part in parts} == {"encoder_model", "decoder_model_merged"}
    how = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": beams, "do_sample": False}
    how |= {"return_dict_in_generate": True, "output_logits": True}
    got, expected = (model.generate(**inputs, **how) for model in (ours, theirs))
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert len(got.logits) == 6
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)
