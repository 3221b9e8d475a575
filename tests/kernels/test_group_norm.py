"""Group and instance norm between convolutions, where the channels stay last."""

import io

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.train import SGD, Trainer
from tests.kernels.support import both, kernel_ops, runs, scan_kernels
from tests.passes.test_channels_last import group_norm, pointwise_conv


@st.composite
def networks(draw, dtypes=("float32", "float32", "float64")):
    b, dtype = scan.ProgramBuilder(), draw(st.sampled_from(dtypes))
    channels, groups = draw(st.sampled_from([(24, 8), (8, 8), (33, 1), (64, 32), (130, 2)]))
    x = b.data(["n", channels, "h", *draw(st.sampled_from([[9], [], [2, 3]]))], dtype=dtype)
    y = pointwise_conv(b, x)
    if draw(st.booleans()):  # Its pixels then lie further apart.
        both_halves = b.Concat(y, pointwise_conv(b, b.Neg(x)), axis=1)
        y = b.Concat(both_halves, group_norm(b, y, groups), axis=1)
    else:
        y = b.Relu(group_norm(b, y, groups))
    return b.program(pointwise_conv(b, y), runs(n=[2, 1, 0, 40], h=[150, 7, 3, 2]))


def test_networks():
    scan_kernels(networks(), uses="group_factors", shares=["group_factors"], examples=12)


def normalized(shape, groups, epsilon=1e-5, dtype="float32"):
    """A pooling of one pixel puts the channels last, and changes no number."""
    b, ones = fw.extend.Builder(), [1] * (len(shape) - 2)
    window = {"kernel_shape": ones, "strides": ones, "dilations": ones, "pads": [0, 0] * len(ones)}
    y = b.AveragePool(b.input("x", dtype, shape), count_include_pad=1, **window)
    graph = b.finish(group_norm(b, y, groups, epsilon))
    assert "group_factors" in kernel_ops(fw.compile(graph).graph)
    return graph


def with_outlier(x):
    x[:, :, 0] = 3e3
    return x


IMAGES = {
    "a large mean": lambda x: x * 1e-2 + 1e4,
    "channels far apart": lambda x: x + 1e3 * np.arange(x.shape[1])[:, None],
    "constant": lambda x: x * 0 + 1e6 / 3,
    "the first pixel stands out": with_outlier,
    "squares that overflow": lambda x: x * 1e25,
}


@pytest.mark.parametrize("groups", [16, 2])
def test_hard_images(groups):
    shape = (2, 16, 50_000)
    graph = normalized(shape, groups)
    for name, change in IMAGES.items():
        x = np.float32(change(np.random.default_rng(0).standard_normal(shape)))
        np.testing.assert_allclose(*both(graph, {"x": x}), rtol=5e-7, atol=5e-7, err_msg=name)


@pytest.mark.parametrize("pixel", [0, 5])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_only_its_group(number, pixel):
    x = np.random.default_rng(0).standard_normal((2, 12, 9), np.float32)
    x[1, 4, pixel] = number
    got, expected = both(normalized(x.shape, 4), {"x": x})
    assert np.isnan(got).sum() == 3 * 9
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_float16_is_measured_in_more_bits():
    x = np.float16(np.random.default_rng(0).normal(900, 300, (1, 8, 30, 30)))
    np.testing.assert_allclose(*both(normalized(x.shape, 2, dtype="float16"), {"x": x}), atol=2e-3)


def test_threads_change_no_bit():
    x = np.random.default_rng(0).standard_normal((1, 40, 90, 90), np.float32)
    graph = normalized(x.shape, 8)
    one, three = (fw.compile(graph, threads=n).run({"x": x})["y"] for n in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_an_empty_batch_and_a_single_line():
    graph = normalized(["n", 8, "h", 3], 2)
    for shape in [(0, 8, 2, 3), (1, 8, 1, 3)]:
        np.testing.assert_array_equal(*both(graph, {"x": np.ones(shape, np.float32)}))


@pytest.mark.filterwarnings("ignore")  # Those of PyTorch's exporter.
@pytest.mark.parametrize("kind", ["group", "instance"])
def test_pytorchs_export_with_dynamic_sides_runs_and_trains(kind):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, file = torch.nn, io.BytesIO()
    norm = nn.GroupNorm(4, 16) if kind == "group" else nn.InstanceNorm2d(16, affine=True)
    for vector in norm.parameters():
        nn.init.normal_(vector)
    network = nn.Sequential(nn.Conv2d(3, 16, 3), norm, nn.SiLU(), nn.Conv2d(16, 8, 1))
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    torch.onnx.export(network, (torch.randn(1, 3, 6, 6),), file, dynamo=False, **options)
    engine, x = fw.compile(file.getvalue()), torch.randn(3, 3, 9, 14)
    assert "group_factors" in kernel_ops(engine.graph)
    (got,) = engine.run({"x": x.numpy()}).values()
    np.testing.assert_allclose(got, network(x).detach(), atol=1e-5)

    trainer = Trainer(file.getvalue(), loss="mse", optimizer=SGD(lr=0.5))
    peer, wanted = torch.optim.SGD(network.parameters(), 0.5), torch.randn(got.shape)
    for _ in range(3):
        loss = nn.functional.mse_loss(network(x), wanted)
        peer.zero_grad()
        loss.backward()
        peer.step()
        assert trainer.step({"x": x.numpy()}, wanted.numpy()) == pytest.approx(loss.item(), 1e-4)
