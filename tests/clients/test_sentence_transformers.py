"""sentence-transformers' ONNX back end, beside its PyTorch one."""

from importlib.util import find_spec

import numpy as np
import pytest

import fusewright.compat.onnxruntime as ort

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(
        not (find_spec("sentence_transformers") and find_spec("optimum")),
        reason="sentence-transformers or optimum-onnx is not installed",
    ),
]

SENTENCES = ["the cat sat", "a dog", "the dog sat on a cat on the mat", "mat"]


def test_it_exports_a_model_embeds_and_saves(installed, tmp_path):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(SENTENCES).split()})]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    source, saved = str(tmp_path / "source"), str(tmp_path / "saved")
    transformers.BertTokenizerFast(tmp_path / "vocab.txt").save_pretrained(source)
    torch.manual_seed(0)
    config = transformers.BertConfig(len(words), 32, 2, 4, 48, initializer_range=0.3)
    transformers.BertModel(config).save_pretrained(source)

    expected = SentenceTransformer(source, device="cpu").encode(SENTENCES)
    exported = SentenceTransformer(source, device="cpu", backend="onnx")
    exported.save_pretrained(saved)
    for model in (exported, SentenceTransformer(saved, device="cpu", backend="onnx")):
        assert isinstance(model[0].auto_model.session, ort.InferenceSession)
        np.testing.assert_allclose(model.encode(SENTENCES, batch_size=3), expected, atol=1e-4)
