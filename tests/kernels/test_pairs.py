"""Products by Winograd's inner product, which run on any host."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from tests.kernels.guard_pages import GuardedBackend
from tests.kernels.support import BACKENDS, both, kernel_ops, runs
from tests.kernels.test_product import with_epilogue

ZEN = GuardedBackend(BACKENDS["zen4"].target)
ROWS, TERMS, COLUMNS = 60, 200, 192


def is_paired(graph, **options):
    engine = fw.compile(graph, **{"backend": ZEN, **options})
    return any("paired" in node.attrs for node in engine.graph.walk())


@st.composite
def layers(draw):
    b, columns = scan.ProgramBuilder(), draw(st.sampled_from([144, 190, 256, 257]))
    if draw(st.booleans()):
        terms = draw(st.sampled_from([288, 289, 304, 383, 2000]))
        x = b.data(["n", "h", terms])
        x = draw(st.sampled_from([b.Relu, b.Neg, lambda x: x]))(x)
        y, axis = b.MatMul(x, b.weights([*draw(st.sampled_from([[], [1]])), terms, columns])), 2
    else:
        channels, window = draw(st.sampled_from([(288, (1, 1)), (49, (2, 3)), (24, (4, 4))]))
        pad, stride = draw(st.integers(0, 1)) + 2 * (window != (1, 1)), draw(st.integers(1, 2))
        x, w = b.data(["n", channels, "h", 3]), b.weights([columns, channels, *window])
        y = b.Conv(x, w, group=1, strides=(stride, 1), dilations=(1, 1), pads=(pad, 0, pad, pad))
        axis = 1
    return b.program(with_epilogue(draw, b, y, axis), runs(n=[1, 2, 0, 3], h=[33, 1, 4, 75]))


@pytest.mark.parametrize("threads", [1, 3])
def test_layers(threads):
    config = scan.Config(backend=ZEN, threads=threads, rtol=5e-6)
    rules = ["winograd.paired_matmul", "winograd.paired_conv"]
    scan.run(layers(), lambda program: config, examples=10, min_success=8, under_test=rules)


def product(
    rows=ROWS, terms=TERMS, columns=COLUMNS, finish=lambda b, y: y, weights=lambda w: w, seed=0
):
    rng, b = np.random.default_rng(seed), scan.ProgramBuilder()
    w = np.float32(weights(rng.standard_normal((terms, columns))))
    graph = b.program(finish(b, b.MatMul(b.data([rows, terms]), b.constant(w)))).graph
    return graph, rng.standard_normal((rows, terms), np.float32), w


def spread(length, octaves, seed):
    return np.exp2(np.random.default_rng(seed).uniform(-octaves, octaves, length))


def withered(w):
    w[1:, 0] = w[:, 2] = w[5] = 0
    w[2:, 1] *= 1e-30
    w[6] *= 1e-42
    return w


WEIGHTS = {
    "plain": lambda w: w,
    "positive": abs,
    "columns apart": lambda w: w * spread(w.shape[1], 30, 1),
    "terms apart": lambda w: w * spread(len(w), 30, 2)[:, None],
    "both apart": lambda w: w * spread(w.shape[1], 20, 1) * spread(len(w), 20, 2)[:, None],
    "withered": withered,
}
INPUTS = {
    "plain": lambda x, w: x,
    "positive": lambda x, w: abs(x) + 3,
    "rows apart": lambda x, w: x * spread(len(x), 50, 3)[:, None],
    "outliers": lambda x, w: x * np.where(abs(x) > 2.7, 1e4, 1),
    "mostly zeros": lambda x, w: x * (x > 2),
    "large where weights are small": lambda x, w: x / abs(w).max(1).clip(1e-25),
}


@pytest.mark.parametrize("weights", WEIGHTS)
def test_each_result_is_as_close_as_the_size_of_its_own_terms_allows(weights):
    graph, x, w = product(terms=1000, weights=WEIGHTS[weights])
    assert is_paired(graph)
    engine = fw.compile(graph, backend=ZEN)
    full = slice(3 * (weights == "withered"), None)
    for name, change in INPUTS.items():
        rows = np.float32(change(x, w))
        error = abs(engine.run({"x0": rows})["y"] - np.float64(rows) @ w)
        # The size of a sum of these terms, if no weight were unusually small for its place.
        columns = np.sqrt(
            np.square(w / abs(w).max(1, keepdims=True).clip(1e-45), dtype=float).mean(0)
        )
        size = np.linalg.norm(np.float64(rows) * abs(w).max(1), axis=1, keepdims=True) * columns
        assert (error <= 2e-5 * size + 1e-36)[:, full].all(), name
        assert (error <= 2e-5 * size.max(1, keepdims=True) + 1e-36).all(), name


@pytest.mark.parametrize("terms", [TERMS, 2000])
@pytest.mark.parametrize("number", [np.inf, -np.inf, np.nan, 1e30, 1e37])
def test_a_row_that_no_scale_suits_comes_out_as_from_plain_products(number, terms):
    graph, x, _ = product(terms=terms, weights=withered)
    x[3, 5], x[9, 20], x[20, -1], x[21] = number, number, number, x[21] * 1e-30
    got, expected = (
        fw.compile(graph, backend=ZEN, skip=skip).run({"x0": x})["y"] for skip in ([], ["winograd"])
    )
    for own, plain in zip(got, expected, strict=True):
        size = abs(plain[np.isfinite(plain)]).max(initial=0)
        np.testing.assert_allclose(own, plain, atol=1e-5 * size)


def test_rows_and_columns_of_zeros_give_zeros():
    graph, x, _ = product(weights=withered)
    x[7] = 0
    got, _ = both(graph, {"x0": x}, backend=ZEN)
    assert is_paired(graph)
    assert not got[7].any()
    assert not got[:, 2].any()


def test_its_operands_stay_wide_beside_narrow_ones():
    """The scales of so many terms are a large constant that 16 bits would hold."""
    b = scan.ProgramBuilder()
    narrow = b.constant(np.round(b.weights([100, 4200]).data * 64))
    program = b.program(b.MatMul(b.MatMul(b.data([ROWS, 100]), narrow), b.weights([4200, COLUMNS])))
    assert is_paired(program.graph)
    got, expected = both(program.graph, *program.feeds, backend=ZEN)
    np.testing.assert_allclose(got, expected, atol=5e-6 * abs(expected).max())


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 31},
        {"terms": 64},
        {"columns": 48},
        {"finish": lambda b, y: b.Greater(y, 0)},
        {"finish": lambda b, y: b.Log(b.Abs(y))},
        {"weights": lambda w: np.where(w > 3, np.inf, w)},
        {"weights": lambda w: np.round(w * 64)},
        {"weights": lambda w: w * np.eye(*w.shape)},
        {"weights": lambda w: w * np.tri(*w.shape)},
        {
            "weights": lambda w: (
                w * np.kron(np.eye(2) + 1e-6, np.ones(np.divide(w.shape, 2).astype(int)))
            )
        },
    ],
)
def test_near_misses_stay_plain(change):
    assert not is_paired(product(**change)[0])


@pytest.mark.parametrize(
    "options",
    [{"skip": ["winograd"]}, {"precision": "fp16"}, {"backend": BACKENDS["avx512bf16"]}],
)
def test_other_settings_stay_plain(options):
    assert not is_paired(product()[0], **options)


def test_a_row_does_not_depend_on_the_threads_or_on_other_rows():
    graph, x, _ = product(rows=500, columns=384)
    one, three = (fw.compile(graph, backend=ZEN, threads=n) for n in (1, 3))
    np.testing.assert_array_equal(one.run({"x0": x})["y"], three.run({"x0": x[::-1]})["y"][::-1])


def test_in_a_chain():
    b = scan.ProgramBuilder()
    wide = b.Relu(b.MatMul(b.data([2, "h", 144]), b.weights([144, 384])))
    program = b.program(b.MatMul(wide, b.weights([384, 144])), runs(h=[3000, 1, 50]))
    shapes = {"x0": [2, 3000, 144]}
    assert "in_cache" in kernel_ops(fw.compile(program.graph, backend=ZEN, shapes=shapes).graph)
    assert is_paired(program.graph, shapes=shapes)
    got, expected = both(program.graph, program.feeds[0], backend=ZEN, shapes=shapes)
    np.testing.assert_allclose(got, expected, atol=3e-6 * abs(expected).max())


def test_the_reference_reads_the_packed_form():
    graph, x, w = product()
    packed = fw.compile(graph, backend=ZEN).graph
    got = fw.compile(packed, backend="reference").run({"x0": x})["y"]
    np.testing.assert_array_equal(got, np.float32(np.float64(x) @ w))


def test_the_profile_has_a_peak_for_it():
    backend = BACKENDS["zen4"]
    nodes = fw.compile(product()[0], backend=backend).graph.nodes
    ((unit, peak),) = backend.other_units(nodes, 1).values()
    assert unit == "paired_float32"
    assert peak > 0
