"""The Trainer: optimizers, losses, options, checkpoints and export."""

import copy
import io
import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fusewright as fw
from fusewright.backends.cpu.support import is_native
from fusewright.engine.models import to_onnx
from fusewright.train import SGD, AdamW, MixedPrecision, Trainer
from tests.formats.models import in_onnxruntime, parse

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 5)).astype(np.float32)
CLASSES = np.array([0, 2, 1, -100, 2, 0])
TARGETS = RANDOM.dirichlet(np.ones(3), 6).astype(np.float32)


def model_of(text, **shapes):
    model, random = parse(text), np.random.default_rng(1)
    for name, shape in shapes.items():
        array = random.uniform(0.5, 1.5, shape) if name == "var" else random.normal(0, 0.5, shape)
        model.graph.initializer.append(numpy_helper.from_array(np.float32(array), name))
    return model


def arrays(model):
    if isinstance(model, onnx.ModelProto):
        return {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    return {value.name: value.data for value in model.constants if value.name}


def dense(last="Identity"):
    text = f"""g (float[n, 5] x) => (float[n, 3] y) {{
        h = Gemm<transB=1>(x, w1, b1)  t = Tanh(h)  z = MatMul(t, w2)  y = {last}(z) }}"""
    return model_of(text, w1=(4, 5), b1=4, w2=(4, 3))


def normalized(training_mode=0):
    text = f"""g (float[n, 5] x) => (float[n, 3] y) {{
        h = MatMul(x, w)
        y {", m, v" * training_mode} = BatchNormalization
            <momentum=0.75, training_mode={training_mode}>(h, gamma, beta, mean, var) }}"""
    return model_of(text, w=(5, 3), gamma=3, beta=3, mean=3, var=3)


def torch_losses(torch, y, kind):
    functional = torch.nn.functional
    if kind == "mse":
        return functional.mse_loss(y, torch.tensor(TARGETS))
    return functional.cross_entropy(y, torch.tensor(TARGETS if kind == "soft" else CLASSES))


@pytest.mark.parametrize(
    ("optimizer", "options", "kind", "last"),
    [
        ("SGD", {"lr": 0.1}, "classes", "Identity"),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.1}, "mse", "Identity"),
        ("AdamW", {"lr": 0.05}, "soft", "Identity"),
        ("AdamW", {"lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0.3}, "classes", "Softmax"),
    ],
)
def test_against_pytorch(optimizer, options, kind, last):
    torch = pytest.importorskip("torch")
    model = dense(last)
    theirs = {name: torch.tensor(a, requires_grad=True) for name, a in arrays(model).items()}
    peer = getattr(torch.optim, optimizer)(theirs.values(), **options)
    loss = "mse" if kind == "mse" else "cross_entropy"
    trainer = Trainer(model, loss=loss, optimizer=getattr(fw.train, optimizer)(**options))
    for _ in range(4):
        hidden = torch.tanh(torch.tensor(X) @ theirs["w1"].T + theirs["b1"])
        expected = torch_losses(torch, hidden @ theirs["w2"], kind)
        peer.zero_grad()
        expected.backward()
        peer.step()
        got = trainer.step({"x": X}, CLASSES if kind == "classes" else TARGETS)
        assert got == pytest.approx(expected.item(), rel=1e-5)
    exported = arrays(to_onnx(trainer.export()))
    for name, tensor in theirs.items():
        np.testing.assert_allclose(exported[name], tensor.detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore")  # Those of PyTorch's exporter.
def test_a_transformer_encoder():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", batch_first=True)
    network = torch.nn.Sequential(torch.nn.Embedding(11, 16), layer, torch.nn.Linear(16, 11))
    tokens, file = torch.randint(11, (3, 7)), io.BytesIO()
    plain = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING}
    torch.onnx.export(
        network, (tokens,), file, input_names=["x"], do_constant_folding=False, **plain
    )
    trainer = Trainer(file.getvalue(), loss="cross_entropy", optimizer=SGD(lr=0.5))
    peer = torch.optim.SGD(network.parameters(), 0.5)
    for _ in range(3):
        loss = torch.nn.functional.cross_entropy(network(tokens).mT, tokens.flip(1))
        peer.zero_grad()
        loss.backward()
        peer.step()
        got = trainer.step({"x": tokens.numpy()}, tokens.flip(1).numpy())
        assert got == pytest.approx(loss.item(), rel=1e-4)
    expected = dict(network.named_parameters())
    assert trainer.parameters.keys() == expected.keys()
    for name, array in trainer.parameters.items():
        np.testing.assert_allclose(array, expected[name].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"trainable": ["w2"]}, {"w2"}),
        ({"trainable": "/first/*"}, {"w1", "b1"}),
        ({"trainable": ["/first/*", "w2"], "frozen": ["b1"]}, {"w1", "w2"}),
    ],
)
def test_trainable_matches_weights_and_nodes(options, expected):
    model = dense()
    model.graph.node[0].name = "/first/Gemm"
    assert set(Trainer(model, loss="mse", **options).parameters) == expected
    with pytest.raises(fw.FusewrightError, match="trainable= has 'fc'"):
        Trainer(model, loss="mse", trainable=["fc"])


def test_frozen_parameters_and_the_model_stay_as_they_are():
    graph = fw.load(model := dense())
    before = copy.deepcopy(arrays(graph))
    trainer = Trainer(graph, loss="mse", frozen=["*1"])
    trainer.step({"x": X}, TARGETS)
    assert list(trainer.parameters) == ["w2"]
    assert all(np.array_equal(before[name], array) for name, array in arrays(graph).items())
    hidden = np.tanh(X @ arrays(model)["w1"].T + arrays(model)["b1"])
    (y,) = in_onnxruntime(to_onnx(trainer.export()), {"x": X})
    np.testing.assert_allclose(y, hidden @ trainer.parameters["w2"], atol=1e-5)
    assert not np.array_equal(trainer.parameters["w2"], arrays(model)["w2"])


@pytest.mark.parametrize(
    ("training_mode", "asked", "momentum"), [(0, False, 1), (1, False, 0.75), (0, True, 0.9)]
)
def test_batch_norm_uses_the_statistics_that_it_is_told_to(training_mode, asked, momentum):
    model = normalized(training_mode)
    old, trainer = arrays(model), Trainer(model, loss="mse", batch_statistics=asked)
    h = X @ old["w"]
    mean, var = (old["mean"], old["var"]) if momentum == 1 else (h.mean(0), h.var(0))
    y = (h - mean) / np.sqrt(var + 1e-5) * old["gamma"] + old["beta"]
    assert trainer.step({"x": X}, TARGETS) == pytest.approx(np.mean((y - TARGETS) ** 2), rel=1e-5)
    assert list(trainer.parameters) == ["w", "gamma", "beta"]
    new = arrays(exported := trainer.export())
    assert exported.op_types() == ["MatMul", "BatchNormalization"]
    for name, batch in (("mean", h.mean(0)), ("var", h.var(0))):
        np.testing.assert_allclose(new[name], momentum * old[name] + (1 - momentum) * batch, 1e-5)


def test_a_saved_model_keeps_its_training_mode():
    model = normalized(1)
    again = to_onnx(fw.load(model))
    assert fw.load(again).op_types() == fw.load(model).op_types()
    np.testing.assert_allclose(*(in_onnxruntime(m, {"x": X})[0] for m in (again, model)), 1e-5)


def test_dropout_in_training_mode(tmp_path):
    """At this learning rate, a weight falls by 1 where it was kept."""
    text = """g (float[n, 4096] x) => (float y) <float rate = {0.2}, bool on = {1}> {
        h = Mul(x, w)  d = Dropout(h, rate, on)  y = ReduceSum<keepdims=0>(d) }"""
    feed, model = {"x": np.ones((1, 4096), np.float32)}, model_of(text, w=4096)
    trainer, masks = Trainer(model, optimizer=SGD(0.8)), []
    trainer.save(tmp_path / "start")
    for step in range(3):
        if step == 2:
            trainer.load(tmp_path / "start")
        before, loss = trainer.parameters["w"], trainer.step(feed)
        masks.append(kept := trainer.parameters["w"] != before)
        np.testing.assert_allclose(trainer.parameters["w"], before - kept, atol=1e-6)
        assert loss == pytest.approx((before * kept).sum() / 0.8, abs=0.01)
    assert np.mean(masks[:2]) == pytest.approx(0.8, abs=0.02) and (masks[0] == masks[2]).all()
    assert abs(np.corrcoef(*masks[:2])[0, 1]) < 0.05
    assert all(map(is_native, trainer.graph.nodes))
    assert trainer.export().op_types() == ["Mul", "ReduceSum", "Reshape"]


def stateful(threads=1):
    optimizer = AdamW(lambda updates: 0.1 / (1 + updates))
    amp = MixedPrecision(loss_scale=256, grow_after=3, shrink_after=1, shrink=0.5)
    return Trainer(normalized(1), loss="mse", optimizer=optimizer, amp=amp, threads=threads)


def test_an_overflow_skips_the_step_and_a_checkpoint_resumes_bit_for_bit(tmp_path):
    first, second = stateful(), stateful(threads=3)
    first.step({"x": X}, TARGETS)
    before = arrays(first.export())
    first.step({"x": X}, TARGETS * 1e6)
    assert (first.steps, first.skipped_steps, first.loss_scale) == (2, 1, 128)
    assert all(np.array_equal(before[name], a) for name, a in arrays(first.export()).items())
    first.step({"x": X}, TARGETS)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    for _ in range(3):
        assert first.step({"x": X}, TARGETS) == second.step({"x": X}, TARGETS)
    assert (second.steps, second.skipped_steps, second.loss_scale) == (6, 1, 256)
    ours, theirs = (arrays(trainer.export()) for trainer in (first, second))
    assert all(ours[name].tobytes() == theirs[name].tobytes() for name in ours)
    assert {array.dtype for array in ours.values()} == {np.dtype(np.float32)}


@pytest.fixture(scope="module")
def shared():
    return Trainer(dense(), loss="cross_entropy")


def test_bad_checkpoints(shared, tmp_path, monkeypatch):
    path, random = tmp_path / "state", np.random.default_rng(0)
    shared.save(path)
    good, before = path.read_bytes(), shared.parameters
    with pytest.raises(fw.FusewrightError, match="same model, optimizer"):
        Trainer(dense(), loss="mse", frozen=["w1"]).load(path)
    with monkeypatch.context() as patch, pytest.raises(fw.FusewrightError, match="No space"):
        patch.setattr(zipfile.ZipFile, "open", raising(OSError(28, "No space left")))
        shared.save(path)
    assert path.read_bytes() == good and list(tmp_path.iterdir()) == [path]
    for at in random.integers(len(good), size=200):
        flipped = good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]
        path.write_bytes(flipped if at % 2 else good[:at])
        try:
            shared.load(path)
        except fw.FusewrightError as error:
            assert "Checkpoint" in str(error)
        assert all(np.array_equal(before[name], a) for name, a in shared.parameters.items())


def test_a_checkpoint_of_version_1_opens(tmp_path):
    """Written as the docs describe it."""
    names = ["w2", "w2@velocity"]
    header = {"format": "fusewright checkpoint", "version": 1, "names": names}
    header |= {"steps": 7, "skipped": 0, "loss_scale": 1, "streak": 0}
    ones, text = np.ones((4, 3), np.float32), json.dumps(header).encode()
    np.savez(tmp_path / "old.npz", ones, 2 * ones, header=np.frombuffer(text, np.uint8))
    trainer = Trainer(dense(), loss="cross_entropy", optimizer=SGD(1, momentum=0.5), frozen="*1")
    trainer.load(tmp_path / "old.npz")
    trainer.step({"x": X}, np.full(len(X), -100))
    assert trainer.steps == 8 and not trainer.parameters["w2"].any()


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        ({"x": X}, None, "needs labels"),
        ({"x": X}, CLASSES + 1, "from 0 to 2"),
        ({"x": X}, CLASSES[:4], "labels"),
        ({"x": X}, ["cat"] * 6, "must be numbers"),
        ({"x": X, "w1": X}, CLASSES, "the keys"),
        (X, CLASSES, "takes a dict"),
        ({"x": X * np.nan}, CLASSES, "nothing was updated"),
    ],
)
def test_a_bad_step_changes_nothing(shared, inputs, labels, message):
    with pytest.raises(fw.FusewrightError, match=message):
        shared.step(inputs, labels)
    assert shared.steps == 0 and np.array_equal(shared.parameters["w1"], arrays(dense())["w1"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "y"}, "one number"),
        ({"frozen": ["w3"]}, "matches nothing"),
        ({"frozen": ["*"]}, "nothing to train"),
        ({"optimizer": "sgd"}, "SGD or AdamW"),
        ({"amp": "fp8"}, "amp= takes"),
        ({"skip": ["resunits"]}, "Did you mean 'resunit'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fw.FusewrightError, match=message):
        Trainer(dense(), **{"loss": "mse"} | options)
