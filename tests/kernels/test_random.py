"""Random numbers: their distribution, and that a seed fixes them on every back end."""

import math

import numpy as np
import pytest

import fusewright as fw
from tests.formats.models import parse
from tests.kernels.guard_pages import GuardedBackend
from tests.kernels.support import BACKENDS, kernel_ops

COUNT = 200_000
DISTRIBUTIONS = {
    "Uniform": lambda x: x,
    "Normal": np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2),
}
kinds = pytest.mark.parametrize("kind", DISTRIBUTIONS)


def drawing(kind, dtype="float", attributes="<seed = 5.0>"):
    return parse(f"g ({dtype}[n, m] x) => ({dtype}[] y) {{ y = Random{kind}Like{attributes}(x) }}")


def drawn(engine, *shape):
    return engine.run({"x": np.zeros(shape, engine.inputs[0].dtype)})["y"]


@kinds
@pytest.mark.parametrize("dtype", ["float", "double", "float16"])
def test_the_distribution(kind, dtype):
    engine = fw.compile(drawing(kind, dtype))
    first, second = (np.float64(drawn(engine, COUNT // 100, 100)).ravel() for _ in range(2))
    shares = DISTRIBUTIONS[kind](np.sort(first))
    assert shares[0] >= 0 and shares[-1] < 1
    # Kolmogorov's bound, which a true sample passes 999 times in 1,000.
    assert abs(shares - (np.arange(COUNT) + 0.5) / COUNT).max() < 1.95 / math.sqrt(COUNT)
    for other in (second, *(np.roll(first, lag) for lag in (1, 2, 16, 100))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / math.sqrt(COUNT)


@kinds
@pytest.mark.parametrize("target", BACKENDS)
def test_a_seed_gives_the_references_numbers(kind, target):
    engine = fw.compile(drawing(kind), backend=GuardedBackend(BACKENDS[target].target), threads=3)
    reference = fw.compile(drawing(kind), backend="reference")
    assert "BitShift" in kernel_ops(engine.graph)
    for shape in [(3, 17), (0, 4), (1, 1), (300, 130)]:
        got, expected = drawn(engine, *shape), drawn(reference, *shape)
        np.testing.assert_allclose(got, expected, rtol=1e-6 * (kind == "Normal"), strict=True)


@kinds
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_seed_gives_the_same_numbers_beside_another_engine(kind, backend):
    pytest.importorskip(backend)
    engines = [fw.compile(drawing(kind), backend=name) for name in (backend, "reference")]
    for _ in range(2):
        np.testing.assert_allclose(*(drawn(engine, 5, 17) for engine in engines), atol=1e-5)


@kinds
def test_without_a_seed_no_two_draws_are_alike(kind):
    model = parse(f"""g () => (float[] y, float[] z) {{
        y = Random{kind}<shape = [9]>()  z = Random{kind}<shape = [9]>() }}""")
    engines = fw.compile(model), fw.compile(model)
    found = [y.tobytes() for engine in engines * 2 for y in engine.run({}).values()]
    assert len(set(found)) == 8


def test_an_engine_file_starts_from_the_seed(tmp_path):
    engine = fw.compile(drawing("Normal"))
    first = drawn(engine, 2, 9)
    engine.save(tmp_path / "m.fwe")
    np.testing.assert_array_equal(drawn(fw.load_engine(tmp_path / "m.fwe"), 2, 9), first)
