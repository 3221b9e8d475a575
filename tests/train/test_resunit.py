"""The resunit pass and its kernels: on the reference network, and on drawn units."""

import random
from collections import Counter

import numpy as np
import pytest

import fusewright as fw
from benchmarks.resunit import FusewrightTrainer, ResidualNetwork, TorchTrainer, relative
from fusewright import scan
from fusewright.engine.compiler import lower
from fusewright.engine.options import Options
from fusewright.ops import compose
from fusewright.ops.evaluator import evaluate
from fusewright.train.losses import Loss
from fusewright.train.step import build_step
from fusewright.train.weights import TrainableModel
from tests.kernels.guard_pages import GuardedBackend
from tests.kernels.support import BACKENDS
from tests.train.test_gradients import DEPTH

FUSED = ("fused_scale_bias_relu_conv_bn", "fused_scale_bias_add_relu", "fused_dconv_drelu_dbn")
HALF = fw.train.MixedPrecision(loss_scale=128)
both_shortcuts = pytest.mark.parametrize("projected", [False, True], ids=["identity", "projected"])


def counts(graph):
    found = Counter(graph.op_types())
    return tuple(found[name] for name in FUSED)


def step_graph(model, loss="loss", optimizer=None):
    weights = TrainableModel(model, (), False)
    optimizer = optimizer or fw.train.SGD(lr=1)
    return build_step(weights, Loss.of(weights.graph, loss), optimizer, False, ())


@both_shortcuts
@pytest.mark.parametrize("channels_last", [True, False], ids=["nhwc", "nchw"])
def test_what_it_yields(projected, channels_last):
    model, backend = ResidualNetwork(projected).onnx(channels_last=channels_last), BACKENDS["avx2"]
    convs = 8 if projected else 6
    assert counts(fw.optimize(model)) == (convs, 2, 0)
    assert counts(fw.optimize(model, passes=["resunit"])) == (convs, 2, 0)
    assert counts(lower(fw.load(model), Options.of(backend=backend)).graph) == (convs, 2, 0)
    if not channels_last:  # The tests of the results count those with channels last.
        assert counts(lower(step_graph(model).graph, Options.of(backend=backend)).graph) == (
            convs,
            2,
            6,
        )


def test_running_statistics_stay_running():
    network = ResidualNetwork(size=6)
    model, feed = network.onnx(training_mode=False), {"x": network.batch(1, 2)}
    assert counts(fw.optimize(model)) == counts(fw.optimize(model, passes=["resunit"])) == (0, 0, 0)
    trainer = fw.train.Trainer(model)
    assert counts(trainer.graph) == (0, 0, 0)
    expected = fw.compile(model, backend="reference").run(feed)["loss"]
    assert trainer.step(feed) == pytest.approx(expected, rel=1e-5)
    stored = {value.name: value.data for value in trainer.export().constants}
    np.testing.assert_array_equal(stored["stem.var"], network.weights["stem.var"])


@both_shortcuts
def test_against_pytorch(projected):
    pytest.importorskip("torch")
    network, rate = ResidualNetwork(projected), 0.1
    exact, single = (TorchTrainer(network, rate, dtype) for dtype in ("float64", "float32"))
    fused, unfused = (FusewrightTrainer(network, rate, skip) for skip in ([], ["resunit"]))
    assert counts(fused.trainer.graph) == (8 if projected else 6, 2, 6)
    assert counts(unfused.trainer.graph) == (0, 0, 0)
    single.step(single.prepare(network.batch(0)))
    for step in range(5):
        expected, *losses = (
            t.step(t.prepare(network.batch(step))) for t in (exact, fused, unfused)
        )
        assert losses == pytest.approx([expected] * 2, rel=1e-3)
        for name, gradient in exact.gradients().items() if step == 0 else ():
            allowed = max(1e-2, 3 * relative(single.gradients()[name], gradient))
            for ours in (fused, unfused):
                assert relative(ours.gradients()[name], gradient) < allowed, name
    for ours in (fused, unfused):
        stored = {value.name: value.data for value in ours.trainer.export().constants}
        assert stored.keys() == network.weights.keys()
        for name, array in stored.items():
            assert relative(array, exact.tensors[name].detach().numpy()) < 1e-3, name


@both_shortcuts
def test_float16_fused_and_unfused(projected):
    network, skips = ResidualNetwork(projected), ([], ["resunit"])
    model, feeds = network.onnx(), [{"x": network.batch(step)} for step in range(5)]
    options = {"optimizer": fw.train.SGD(lr=0.001), "amp": HALF}
    fused, unfused = (fw.train.Trainer(model, **options, skip=skip) for skip in skips)
    assert counts(fused.graph) == (8 if projected else 6, 2, 6)
    assert {n.output.dtype for n in fused.graph.nodes if n.op.name in FUSED} == {np.dtype("f2")}
    losses = [[trainer.step(feed) for feed in feeds] for trainer in (fused, unfused)]
    np.testing.assert_allclose(*losses, atol=1e-3, rtol=1e-2)
    assert fused.skipped_steps == unfused.skipped_steps == 0

    engines = [fw.compile(model, precision="fp16", skip=skip) for skip in skips]
    assert counts(engines[0].graph) == (8 if projected else 6, 2, 0)
    forward = [[engine.run(feed)["loss"] for feed in feeds] for engine in engines]
    np.testing.assert_allclose(*forward, atol=1e-3, rtol=1e-2)
    assert forward[0][0] == pytest.approx(losses[0][0], rel=1e-2)


def unit(seed, miss=None, dtype=np.float32):
    """Two residual units of any shape, with a loss that weighs each element differently."""
    r, b = random.Random(seed), scan.ProgramBuilder(seed)
    widths, extra = [3, 8, 16, 16, 24, 33, 64], {}

    def layer(x, filters, stride=1, **changes):
        taps, dilation, group = (
            r.choice([1, 3, 3, 3]),
            r.choice([1, 1, 1, 2]),
            changes.get("group", 1),
        )
        y = b.Conv(
            x,
            b.weights([filters, x.shape[1] // group, taps, taps], dtype=dtype),
            *[b.weights([filters], dtype=dtype)] * (miss == "bias"),
            group=group,
            strides=[stride] * 2,
            dilations=[dilation] * 2,
            pads=[taps // 2 * dilation] * 4,
        )
        vectors = [b.weights([filters], 0.5, 1, dtype) for _ in range(4)]
        if miss == "running":
            return b.BatchNormalization(y, *vectors, epsilon=1e-3)
        return b.batch_norm_training(y, *vectors, epsilon=1e-3, momentum=0.9)

    x = b.data(["n", 8 if miss else r.choice(widths), "h", "w"], dtype=dtype)
    for _ in range(1 if miss else 2):
        stride = 1 if miss else r.choice([1, 1, 2])
        filters = x.shape[1] if miss or r.random() < 0.5 else r.choice(widths)
        inner = b.Relu(layer(x, 8 if miss else r.choice(widths), stride))
        y = layer(inner, filters, group=2 if miss == "grouped" else 1)
        total = b.Add(y, x if (stride, filters) == (1, x.shape[1]) else layer(x, filters, stride))
        extra = {"sum-is-output": total, "norm-is-output": y, "inner-is-output": inner}
        x = b.Sigmoid(total) if miss == "sigmoid" else b.Relu(total)
    places = b.Cast(b.Reshape(b.Iota(count=x.size), shape=x.shape), to=x.dtype)
    loss = compose.reduce(b, "ReduceMean", b.Mul(x, b.Sin(places)), range(4), keep=False)
    runs = [{"n": 2, "h": 9, "w": 7}, {"n": 1, "h": 5, "w": 22}, {"n": 11, "h": 8, "w": 8}]
    return b.program({"loss": loss} | ({"seen": extra[miss]} if miss in extra else {}), runs)


@pytest.mark.parametrize("seed", range(4 * DEPTH))
def test_drawn_units_against_the_reference(seed):
    """In float64, no ReLU is near enough to 0 to differ, so gradients can be held tightly."""
    dtype, backend = (np.float32, np.float64)[seed % 2], list(BACKENDS.values())[2 * seed % 7]
    program = unit(seed, dtype=dtype)
    step = step_graph(program.graph, optimizer=fw.train.SGD(lr=1, momentum=0.5))
    engine = fw.compile(step.graph, backend=GuardedBackend(backend.target), threads=1 + seed % 3)
    assert counts(engine.graph)[0] >= 4 and counts(engine.graph)[1] == 2
    for feed in program.feeds:
        feed = feed | step.initial | {"lr": np.array(1.0)}
        expected = evaluate(step.graph, [feed[x.name] for x in step.graph.inputs])
        for (name, got), wanted in zip(engine.run(feed).items(), expected, strict=True):
            error = np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-3)
            assert error < (1e-2 if dtype == np.float32 else 1e-9), name


@pytest.mark.parametrize(
    ("miss", "expected"),
    [
        ("running", (0, 0, 0)),
        ("bias", (0, 0, 0)),
        ("grouped", (0, 0, 0)),
        ("sigmoid", (0, 0, 0)),
        ("sum-is-output", (0, 0, 0)),
        ("norm-is-output", (0, 0, 0)),
        ("inner-is-output", (1, 1, 0)),
        ("none", (2, 1, 0)),
    ],
)
def test_near_misses(miss, expected):
    program = unit(1, miss)
    optimized = fw.optimize(program.graph)
    assert counts(optimized) == expected
    report = fw.verify(optimized, program.feeds[0])
    assert report.ok, report
    results = (
        evaluate(graph, list(program.feeds[0].values())) for graph in (optimized, program.graph)
    )
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_large_mean_costs_no_variance():
    b = scan.ProgramBuilder()
    program = b.program(b.channel_moments(b.data([4, 9, 50, 16], 10_000, 10_001)))
    (got,) = fw.compile(program.graph).run(program.feeds[0]).values()
    np.testing.assert_allclose(got[1], program.feeds[0]["x0"].var((0, 1, 2), np.float64), rtol=1e-3)


@pytest.mark.parametrize("target", ["avx512bf16", "amx"])
def test_bfloat16_trains_as_float32_does(target):
    network = ResidualNetwork(True, size=8, channels=32)
    model, feed = network.onnx(), {"x": network.batch(0)}
    narrow, wide = (
        fw.train.Trainer(model, optimizer=fw.train.SGD(lr=1), amp=amp, backend=BACKENDS[target])
        for amp in ("bf16", None)
    )
    assert counts(narrow.graph) == counts(wide.graph)
    before = wide.parameters
    assert narrow.step(feed) == pytest.approx(wide.step(feed), rel=1e-2)
    changes = [
        np.concatenate([(each.parameters[name] - before[name]).ravel() for name in before])
        for each in (narrow, wide)
    ]
    # Rounding flips some Relus, which moves the gradient by about the root of their share.
    assert 0 < relative(*changes) < 0.25
