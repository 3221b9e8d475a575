"""Quantization-aware fine-tuning, from Python and from the command."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app
from fusewright.quant.batches import Batches
from fusewright.quant.weights import pair_safe
from tests.quant.support import cnn, error, mlp, pictures, run, run_in_onnxruntime, vectors


def integers(graph):
    return {x.name: x.data for x in graph.constants if x.name.endswith("@quantized")}


def test_distilling_lowers_the_error_and_exports_standard_nodes(capsys):
    """The pictures are much alike, so there is room for some weights to make up for others."""
    random, model = np.random.default_rng(0), cnn()
    pattern = random.normal(size=(3, 6, 6))
    unseen, *data = (
        {"x": np.float32(pattern * random.normal(size=(32, 1, 1, 1)))} for _ in range(161)
    )
    plain = fw.quantize(model, data[:8], weight_bits=3)
    tuned = fw.quantize(model, data, weight_bits=3, finetune=True, epochs=1)
    assert "with 3-bit weights" in (said := capsys.readouterr().out) and "lowered the loss" in said
    expected, got = run(model, unseen), run(tuned, unseen)
    assert error(got, expected) < 0.7 * error(run(plain, unseen), expected)
    assert tuned.op_types() == plain.op_types() and list(tuned.outputs) == list(model.outputs)
    assert integers(tuned).keys() == integers(plain).keys() != set()
    assert {abs(levels).max() for levels in integers(tuned).values()} == {3}
    assert fw.quant.scales(tuned).keys() == fw.quant.scales(plain).keys()
    assert error(run_in_onnxruntime(tuned, unseen), got) < 0.02


def test_the_command_trains_on_labels(tmp_path, monkeypatch):
    """The labels are not what the model says, so only training on them can match them."""
    x = np.random.default_rng(0).normal(size=(2048, 16)).astype(np.float32)
    labels = x[:, :3].argmax(1)
    fw.save(mlp(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "y.json").write_text(json.dumps(labels.tolist()))
    monkeypatch.chdir(tmp_path)
    words = "quantize m.onnx -d x.npy --finetune --labels y.json -o q.onnx --epochs 2 --lr 0.03"
    result = CliRunner().invoke(app, [*words.split(), "--json"])
    assert result.exit_code == 0, result.output
    report, graph = json.loads(result.stdout)["finetuned"], fw.load(tmp_path / "q.onnx")
    assert len(report["losses"]) == 3 and report["kept_epoch"] and report["target"] == "labels"
    assert (run(graph, {"x": x}).argmax(1) == labels).mean() > 0.9
    for levels in integers(graph).values():
        assert abs(levels[::2].astype(int) + levels[1::2]).max() <= 128


def test_training_that_does_harm_is_dropped(capsys):
    """Rows of very different sizes get steps of their own, and gradients pass through those."""
    data = [{"x": s["x"] * np.logspace(-2, 2, 16, dtype="f4")[:, None]} for s in vectors(8)]
    tuned = fw.quantize(mlp(), data, finetune=True, epochs=1, lr=0.5, max_drop=0.5)
    assert "was dropped" in capsys.readouterr().out
    assert fw.quant.scales(tuned)["x@levels"] == 1
    assert error(run(tuned, data[0]), run(mlp(), data[0])) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs data"),
        ({"data": vectors(1)}, "at least 2 samples"),
        ({"finetune": False, "epochs": 2}, "Turn finetune on"),
        ({"epochs": 0}, "epochs must be"),
        ({"lr": float("nan")}, "lr must be"),
        ({"weight_bits": 9}, "from 2 to 8"),
        ({"labels": np.zeros(4, int)}, "64 rows"),
        ({"labels": np.full(64, 16)}, "from 0 to 15"),
        ({"labels": ["cat"] * 64}, "must be numbers"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.quantize(mlp(), **{"data": vectors(4), "finetune": True} | options)


def test_each_row_keeps_its_label():
    samples, rows = list(pictures(200)), 0
    for sample in samples:
        sample["x"][:, 0, 0, 0] = range(rows, rows := rows + len(sample["x"]))
    batches = Batches(cnn(), samples, np.arange(rows))
    read = [batches.read(group) for group in batches.grouped(range(200), seed=1)]
    assert all((inputs["x"][:, 0, 0, 0] == labels).all() for inputs, labels in read)
    assert sorted(np.concatenate([labels for _, labels in read])) == list(range(rows))
    assert max(len(labels) for _, labels in read) == 32


def test_pair_safe_moves_only_what_it_must():
    levels = np.random.default_rng(0).integers(-127, 128, (1, 50, 9, 2)).astype(np.int8)
    safe = pair_safe(levels).astype(int)
    before, after = (w[:, :, :8:2].astype(int) + w[:, :, 1::2] for w in (levels, safe))
    assert (after == before.clip(-128, 128)).all()
    assert abs(safe - levels).sum() == abs(after - before).sum()
