"""The training examples, on a few made-up pictures in Fashion-MNIST's format."""

import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """There are two classes, dark and bright."""
    random = np.random.default_rng(0)
    for part, count in (("train", 1280), ("t10k", 64)):
        labels = random.integers(2, size=count, dtype=np.uint8)
        pixels = random.integers(100, size=(count, 784), dtype=np.uint8) + 100 * labels[:, None]
        for kind, header, array in (("images-idx3", 16, pixels), ("labels-idx1", 8, labels)):
            packed = gzip.compress(bytes(header) + array.tobytes(), 1)
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(packed)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["example", "--data", ".", "--epochs", "2"])
    return lambda name: runpy.run_path(str(EXAMPLES / name))["main"]


def test_the_resnet_learns(example, capsys):
    example("fashion_mnist.py")()
    assert "Test accuracy 100.00%" in capsys.readouterr().out
    assert fw.load("fashion.onnx").op_types().count("BatchNormalization") == 9


def test_both_ways_to_fine_tune_run(example, capsys):
    def shallow():
        net = main.__globals__["Network"]()
        return net.classify(net.b.Relu(net.conv_bn("stem", net.input, 32, stride=2)))

    main = example("recover_accuracy.py")
    assert main.__globals__["mobilenet"]().op_types().count("Conv") == 17
    main.__globals__["mobilenet"] = shallow
    main()
    assert capsys.readouterr().out.count("100.00% when fine-tuned") == 2
