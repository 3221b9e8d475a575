"""Small random decoders from the real exporters generate what transformers does."""

import copy
import json
import runpy
import subprocess
import sys
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from tests.generate.support import tokenizer

OPTIMUM = find_spec("optimum") and find_spec("optimum.onnxruntime")
GENAI = find_spec("onnxruntime_genai")
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

pytestmark = pytest.mark.filterwarnings("ignore")
needs_optimum = pytest.mark.skipif(not OPTIMUM, reason="optimum-onnx is not installed")

EXAMPLE = Path(__file__).parents[2] / "examples/whisper_transcript.py"
TOKENS = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, **TOKENS}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 512}
SETTINGS = {
    "llama": GROUPED,
    "gpt2": {},
    "qwen3": GROUPED | {"head_dim": 16},
    "gemma2": GROUPED | {"head_dim": 16, "sliding_window": 24, "tie_word_embeddings": False},
    "mistral": GROUPED | {"sliding_window": 24},
    "phi3": GROUPED | {"original_max_position_embeddings": 512},
}
PROMPT = list(range(5, 45))


def seeded(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, **SETTINGS[kind], initializer_range=0.3
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def export(model, folder, task):
    from optimum.exporters.onnx import onnx_export_from_model

    task = f"{task}-with-past"
    onnx_export_from_model(copy.deepcopy(model), folder, task=task, do_validation=False)


def check(model, folder, monkeypatch):
    monkeypatch.setattr("fusewright.generate.generator.CHUNK", 16)
    generator = fw.Generator(folder, threads=1)
    got = list(generator.tokens(PROMPT, max_tokens=200, stop=()))
    logits = model(torch.tensor([PROMPT + got[:-1]])).logits[0, len(PROMPT) - 1 :]
    assert len(set(got)) > 20 and got == logits.argmax(-1).tolist()
    assert list(generator.tokens(PROMPT + got[:9], max_tokens=9, stop=())) == got[9:18]


@needs_optimum
@pytest.mark.parametrize("kind", SETTINGS)
def test_from_optimum(installed, kind, tmp_path, monkeypatch):
    export(model := seeded(kind), tmp_path, "text-generation")
    check(model, tmp_path, monkeypatch)


@pytest.mark.skipif(not GENAI, reason="onnxruntime-genai is not installed")
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "phi3"])
def test_from_the_genai_builder(kind, tmp_path, monkeypatch):
    (model := seeded(kind)).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer()))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", "fp32"]
    places = ["-i", tmp_path, "-o", tmp_path / "built", "-c", tmp_path / "scratch"]
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)
    check(model, tmp_path / "built", monkeypatch)


@needs_optimum
def test_the_whisper_example(installed, tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{part}_{name}": n for name, n in sizes.items() for part in ("encoder", "decoder")}
    config = transformers.WhisperConfig(**sizes, **TOKENS, d_model=32, init_std=0.3)
    config.begin_suppress_tokens = None
    export(
        model := transformers.WhisperForConditionalGeneration(config).eval(),
        tmp_path,
        "automatic-speech-recognition",
    )
    rules = {"decoder_start_token_id": 256, "no_timestamps_token_id": 127, "eos_token_id": 0}
    rules |= {"suppress_tokens": list(range(33)), "begin_suppress_tokens": [], "max_length": 14}
    (tmp_path / "generation_config.json").write_text(json.dumps(rules))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer()))
    samples = np.random.default_rng(0).normal(0, 3000, 40_000).astype("<i2")
    with wave.open(recording := str(tmp_path / "noise.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())

    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path), recording])
    capsys.readouterr()
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    extractor, sound = transformers.WhisperFeatureExtractor(), samples / 2**15
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    np.testing.assert_allclose(example["log_mel"](sound, 80), features, atol=1e-4)
    ids = [256, 127]
    while len(ids) < rules["max_length"]:
        logits = model(features, decoder_input_ids=torch.tensor([ids])).logits
        ids.append(33 + int(logits[0, -1, 33:127].argmax()))
    assert len(set(ids)) > 5 and capsys.readouterr().out == bytes(ids[2:]).decode() + "\n"
