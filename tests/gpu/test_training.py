"""Training on the GPU's kernels."""

import numpy as np
import pytest

import fusewright as fw
from benchmarks.resunit import ResidualNetwork
from fusewright.ops.evaluator import evaluate
from tests.conftest import THOROUGH
from tests.gpu.support import EMULATED
from tests.train.gradient_cases import CASES, POINTWISE
from tests.train.test_gradients import drawn, gradient_graph
from tests.train.test_resunit import HALF, both_shortcuts, counts, step_graph, unit


@pytest.mark.parametrize("name", CASES)
def test_gradients_against_the_reference(name):
    for seed in range(3 if THOROUGH and name not in POINTWISE else 1):
        program = drawn([name], seed, np.float32)
        graph = gradient_graph(program.graph)
        engine = fw.compile(graph, backend=EMULATED)
        assert all(map(EMULATED.is_native, engine.graph.nodes))
        for feed in program.feeds:
            expected = evaluate(graph, list(feed.values()))
            for got, wanted in zip(engine.run(feed).values(), expected, strict=True):
                np.testing.assert_allclose(got, wanted, 0, 1e-4 * max(abs(wanted).max(), 0.1))


@both_shortcuts
@pytest.mark.parametrize(("amp", "rtol"), [(None, 1e-4), (HALF, 1e-2)], ids=["fp32", "fp16"])
def test_the_residual_network_trains_to_the_cpus_losses(projected, amp, rtol):
    network, images = ResidualNetwork(projected, 64 if THOROUGH else 12), 2
    options = {"optimizer": fw.train.SGD(lr=0.01, momentum=0.9), "amp": amp}
    gpu, cpu = (fw.train.Trainer(network.onnx(), **options, backend=b) for b in (EMULATED, "cpu"))
    assert counts(gpu.graph) == (8 if projected else 6, 2, 6)
    assert all(map(EMULATED.is_native, gpu.graph.nodes))
    feeds = [{"x": network.batch(step, images)} for step in range(3)]
    np.testing.assert_allclose(*([t.step(feed) for feed in feeds] for t in (gpu, cpu)), rtol=rtol)
    assert gpu.skipped_steps == cpu.skipped_steps == 0
    for name, expected in cpu.parameters.items():
        np.testing.assert_allclose(
            gpu.parameters[name], expected, 0, 10 * rtol * abs(expected).max()
        )


@pytest.mark.parametrize("seed", range(6 if THOROUGH else 2))
def test_drawn_units_against_the_reference(seed):
    program = unit(seed)
    step = step_graph(program.graph, optimizer=fw.train.SGD(lr=1, momentum=0.5))
    engine = fw.compile(step.graph, backend=EMULATED)
    assert counts(engine.graph)[0] >= 4 and counts(engine.graph)[1] == 2
    for feed in program.feeds:
        feed = feed | step.initial | {"lr": np.array(1.0)}
        expected = evaluate(step.graph, [feed[x.name] for x in step.graph.inputs])
        for (name, got), wanted in zip(engine.run(feed).items(), expected, strict=True):
            assert np.linalg.norm(got - wanted) < 1e-2 * max(np.linalg.norm(wanted), 1e-3), name


def test_adamw_overflows_checkpoints_and_export(tmp_path):
    network = ResidualNetwork(size=6)
    amp = fw.train.MixedPrecision(loss_scale=2.0**40, shrink=2.0**-30, shrink_after=1)
    gpu, cpu = (
        fw.train.Trainer(
            network.onnx(), optimizer=fw.train.AdamW(lr=1e-3), amp=amp, backend=backend
        )
        for backend in (EMULATED, "cpu")
    )
    feeds = [{"x": network.batch(step, 2)} for step in range(3)]
    np.testing.assert_allclose(*([t.step(feed) for feed in feeds] for t in (gpu, cpu)), rtol=1e-2)
    assert gpu.skipped_steps == cpu.skipped_steps == 1
    assert not any(isinstance(array, np.ndarray) for array in gpu._now[0].values())
    for source, target in ((gpu, cpu), (cpu, gpu)):
        source.step(feeds[0])
        source.save(tmp_path / "checkpoint")
        target.load(tmp_path / "checkpoint")
        np.testing.assert_equal(target.parameters, source.parameters)
    stored = {value.name: value.data for value in gpu.export().constants}
    np.testing.assert_array_equal(stored["stem.w"], gpu.parameters["stem.w"])
