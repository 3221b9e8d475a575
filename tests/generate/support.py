"""A tiny decoder's folder, and the same decoder in NumPy, with no cache."""

import json

import numpy as np
import onnx
from onnx import numpy_helper

from tests.formats.models import parse

VOCABULARY, WIDTH, CONTEXT, BOS, EOS = 258, 32, 300, 256, 257
TEMPLATE = """{{ bos_token }}{% for m in messages %}
{% if m.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
{{ m.role }}: {% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""

MODEL = """decoder (int64[b, n] input_ids, int64[b, total] attention_mask, int64[b, n] position_ids,
        float[b, past, 32] "past_key_values.0.key", float[b, past, 32] "past_key_values.0.value")
    => (float[b, n, 258] logits, float[b, ?, 32] "present.0.key", float[b, ?, 32] "present.0.value")
    <int64[1] one = {1}, int64[1] two = {2}, int64 last = {1}, float far = {-1e9}> {
    words = Gather(table, input_ids)  spots = Gather(places, position_ids)  x = Add(words, spots)
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    "present.0.key" = Concat<axis = 1>("past_key_values.0.key", k)
    "present.0.value" = Concat<axis = 1>("past_key_values.0.value", v)
    keys = Transpose<perm = [0, 2, 1]>("present.0.key")  scores = MatMul(q, keys)
    counts = CumSum(attention_mask, last)  columns = Unsqueeze(counts, one)
    rows = Unsqueeze(position_ids, two)  limit = Add(rows, one)  seen = LessOrEqual(columns, limit)
    masked = Where(seen, scores, far)  weights = Softmax(masked)
    mixed = MatMul(weights, "present.0.value")  sum = Add(x, mixed)  h = Tanh(sum)
    logits = MatMul(h, head) }"""

_rng = np.random.default_rng(0)
WEIGHTS = {
    name: _rng.standard_normal(shape, np.float32) * np.float32(scale)
    for name, shape, scale in [
        ("table", (VOCABULARY, WIDTH), 1),
        ("places", (CONTEXT, WIDTH), 0.5),
        ("head", (WIDTH, VOCABULARY), 0.5),
        *((name, (WIDTH, WIDTH), 0.15) for name in ("wq", "wk", "wv")),
    ]
}


def logits_after(ids):
    w = {name: array.astype(np.float64) for name, array in WEIGHTS.items()}
    x = w["table"][ids] + w["places"][: len(ids)]
    scores = np.exp(x @ w["wk"] @ (x[-1] @ w["wq"]))
    return np.tanh(x[-1] + scores / scores.sum() @ x @ w["wv"]) @ w["head"]


def greedy(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits_after(ids).argmax()))
    return ids[len(prompt) :]


def decoder(text=MODEL):
    model = parse(text)
    model.graph.initializer.extend(map(numpy_helper.from_array, WEIGHTS.values(), WEIGHTS))
    return model


def tokenizer():
    """A token for each byte, whose id it is. A text's first space is dropped, as Llama's is."""
    special = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    marks = {"<s>": BOS, "</s>": EOS}
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | marks
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    steps = [{"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    return {
        "added_tokens": [
            {"id": n, "content": text, "special": True, **special} for text, n in marks.items()
        ],
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
    }


def write_folder(folder, text=MODEL):
    folder.mkdir(exist_ok=True)
    onnx.save(decoder(text), folder / "model.onnx")
    marks = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    for name, content in {
        "config": {"max_position_embeddings": CONTEXT, "bos_token_id": BOS, "eos_token_id": EOS},
        "tokenizer": tokenizer(),
        "tokenizer_config": {"chat_template": TEMPLATE, **marks},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
