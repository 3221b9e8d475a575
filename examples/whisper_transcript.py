"""Transcribe a recording with Whisper's encoder and its merged decoder.

pip install tokenizers optimum-onnx
optimum-cli export onnx --model openai/whisper-tiny whisper
python examples/whisper_transcript.py whisper recording.wav [LANGUAGE]
"""

import json
import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import fusewright as fw

RATE, WINDOW, HOP, SECONDS = 16_000, 400, 160, 30


def read_audio(path: str) -> np.ndarray:
    """A 16-bit WAV file, in mono at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise wave.Error("its samples do not have 16 bits")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        sound, rate = frames.reshape(-1, file.getnchannels()).mean(1) / 2**15, file.getframerate()
    count = round(len(sound) * RATE / rate)
    return np.fft.irfft(np.fft.rfft(sound), count) * count / len(sound) if count else sound[:0]


def log_mel(sound: np.ndarray, bands: int) -> np.ndarray:
    """Whisper's features. Its mel scale is linear up to 1 kHz, and logarithmic from there."""
    padded = np.pad(np.pad(sound, (0, SECONDS * RATE - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = np.array([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)[None]


class Whisper:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "generation_config.json").read_text())
        self.bands = json.loads((folder / "config.json").read_text())["num_mel_bins"]
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.encoder = fw.compile(folder / "encoder_model.onnx")
        self.decoder = fw.compile(folder / "decoder_model_merged.onnx")

    def prompt(self, language: str) -> list[int]:
        config, task = self.config, []
        if config.get("is_multilingual"):
            task = [config["lang_to_id"][f"<|{language}|>"], config["task_to_id"]["transcribe"]]
        return [config["decoder_start_token_id"], *task, config["no_timestamps_token_id"]]

    def tokens(self, sound: np.ndarray, language: str) -> Iterator[int]:
        """The keys and values of the text grow in a stream. The first step also makes those of the
        sound, which each later step reads where they lie."""
        (heard,) = self.encoder.run({"input_features": log_mel(sound, self.bands)}).values()
        caches = {
            info.name.replace("past_key_values", "present"): info
            for info in self.decoder.inputs
            if info.name.startswith("past_key_values")
        }
        carry = {output: info.name for output, info in caches.items() if ".decoder." in output}
        crossed = {output: info for output, info in caches.items() if output not in carry}
        stream, ids = self.decoder.stream(carry=carry), self.prompt(language)
        feed = {"encoder_hidden_states": heard}
        for info in crossed.values():
            feed[info.name] = np.zeros(
                (1, info.shape[1], heard.shape[1], info.shape[3]), info.dtype
            )
        banned, end = self.config["suppress_tokens"], self.config["eos_token_id"]
        for step in range(self.config["max_length"] - len(ids)):
            outputs = stream.run(feed | {"input_ids": [ids], "use_cache_branch": [step > 0]})
            logits = outputs["logits"][0, -1]
            logits[banned] = logits[self.config["no_timestamps_token_id"] :] = -np.inf
            if step == 0:
                feed |= {info.name: outputs[output] for output, info in crossed.items()}
                logits[self.config["begin_suppress_tokens"]] = -np.inf
            if (ids := [int(logits.argmax())]) == [end]:
                return
            yield ids[0]

    def transcribe(self, sound: np.ndarray, language: str = "en") -> str:
        """A longer recording is cut every 30 seconds, which may split a word."""
        pieces = (sound[at : at + SECONDS * RATE] for at in range(0, len(sound), SECONDS * RATE))
        return "".join(self.tokenizer.decode([*self.tokens(p, language)]) for p in pieces).strip()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    _, folder, recording, *language = sys.argv
    try:
        sound = read_audio(recording)
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"Cannot read {recording!r} ({error}). Convert it to a 16-bit WAV file.")
    print(Whisper(Path(folder)).transcribe(sound, *language))
