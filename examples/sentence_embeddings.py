"""Rank sentences by how near they are in meaning to a question.

pip install 'tokenizers>=1'
python examples/sentence_embeddings.py ["a question" "a sentence" "another" ...]
"""

import sys

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

import fusewright as fw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "How do I stop my bread from going flat?",
    "The night train to Vienna leaves from platform nine.",
    "Dough collapses when it is left to rise for too long.",
    "Our cat sleeps on the warm oven all afternoon.",
]


class Embedder:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_pretrained(REPOSITORY)
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(max_length=256)
        self.tokenizer = tokenizer.compile()
        self.engine = fw.compile(f"hf://{REPOSITORY}/onnx/model.onnx")  # Once, for every length.

    def __call__(self, texts: list[str]) -> np.ndarray:
        """A unit vector for each text: the mean over its tokens, without the padding."""
        encoded = self.tokenizer.encode_batch(texts)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {
            "input_ids": np.array([text.ids for text in encoded], np.int64),
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
        }
        sums = np.einsum("btc,bt->bc", self.engine.run(inputs)["last_hidden_state"], mask)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


if __name__ == "__main__":
    question, *sentences = sys.argv[1:] or TEXTS
    vectors = Embedder()([question, *sentences])
    print(question)
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences, strict=True))[::-1]:
        print(f"{score:6.3f}  {sentence}")
