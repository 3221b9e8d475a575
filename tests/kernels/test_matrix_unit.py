"""Products on a matrix unit. Where there is none, its instructions run spelled in vectors."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu import host, targets
from tests.kernels.guard_pages import GuardedBackend
from tests.kernels.support import BACKENDS, both, runs
from tests.kernels.test_product import with_epilogue
from tests.passes.test_attention import attentions

AMX = GuardedBackend(BACKENDS["amx"].target)
SAME = {"dilations": (1, 1), "pads": (1, 1, 1, 1)}


def parts_of(graph):
    return [node.attrs["parts"] for node in graph.walk() if "parts" in node.attrs]


@st.composite
def layers(draw, dtype="float32"):
    b, columns = scan.ProgramBuilder(), draw(st.sampled_from([32, 33, 64, 95]))
    whole = dtype == "int32"

    def operands(x, w):
        if whole:
            return b.Cast(b.data(x, 0, 255, "uint8"), to=np.dtype(dtype)), b.weights(
                w, -128, 127, dtype
            )
        return b.data(x), b.weights(w)

    if draw(st.booleans()):
        depth = draw(st.sampled_from([128, 131, 160, 900]))
        y = b.MatMul(
            *operands(["n", "h", depth], [*draw(st.sampled_from([[], [1]])), depth, columns])
        )
        axis = 2
    else:
        group, channels = draw(st.sampled_from([1, 2])), draw(st.sampled_from([33, 40, 64]))
        x, w = operands(["n", group * channels, "h", 5], [group * columns, channels, 2, 3])
        y, axis = b.Conv(x, w, group=group, strides=(draw(st.integers(1, 2)), 1), **SAME), 1
    y = y if whole else with_epilogue(draw, b, y, axis)
    return b.program(y, runs(n=[1, 2, 0, 3], h=[33, 1, 4, 100]))


@pytest.mark.parametrize(
    ("dtype", "precision", "parts", "rtol"),
    [("float32", "fp32", 2, 2e-5), ("float32", "bf16", 1, 8e-3), ("int32", "fp32", 1, 0)],
)
def test_layers(dtype, precision, parts, rtol):
    def on_tiles(program):
        assert parts_of(fw.compile(program.graph, backend=AMX, precision=precision).graph) == [
            parts
        ]
        return True

    config = scan.Config(backend=AMX, threads=3, precision=precision, rtol=rtol)
    scan.run(layers(dtype), lambda program: config, examples=8, min_success=8, valid=on_tiles)


def test_attention():
    config = scan.Config(backend=AMX, threads=3, rtol=3e-5)
    rule = ["split_products.attention"]
    scan.run(attentions(), lambda program: config, examples=10, min_success=3, under_test=rule)


def product(depth=160, columns=40, finish=lambda b, y: y, weights=lambda w: w):
    b = scan.ProgramBuilder()
    w = b.constant(weights(b.weights([depth, columns]).data))
    return b.program(finish(b, b.MatMul(b.data([70, depth]), w)))


def test_weights_that_bfloat16_holds_need_a_product_fewer():
    program = product(weights=lambda w: np.round(w * 64))
    assert parts_of(fw.compile(program.graph, backend=AMX).graph) == [1]
    got, expected = both(program.graph, *program.feeds, backend=AMX)
    np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(
    "change",
    [
        {"depth": 127},
        {"columns": 31},
        {"finish": lambda b, y: b.Greater(y, 0)},
        {"finish": lambda b, y: b.Log(b.Abs(y))},
        {"weights": lambda w: w * np.float32(1e-30)},
        {"weights": lambda w: np.where(w > 0.99, np.float32(np.inf), w)},
    ],
)
def test_near_misses_stay_on_vectors(change):
    assert not parts_of(fw.compile(product(**change).graph, backend=AMX).graph)


def test_the_pass_can_be_skipped_on_any_target():
    for backend in (AMX, "cpu"):
        assert not parts_of(
            fw.compile(product().graph, backend=backend, skip=["split_products"]).graph
        )


def attention():
    b = scan.ProgramBuilder()
    q, k, v = (b.data([2, 40, 32]) for _ in "qkv")
    return b.program(b.MatMul(b.Softmax(b.MatMul(q, b.Transpose(k, perm=(0, 2, 1)))), v))


@pytest.mark.parametrize("number", [np.inf, -np.inf, np.nan, 3.4e38])
@pytest.mark.parametrize(
    ("make", "name"), [(product, "x0"), *((attention, f"x{i}") for i in range(3))]
)
def test_infinities_and_nans_come_out_as_on_vectors(make, name, number):
    program = make()
    program.feeds[0][name][..., 3, 5] = number
    got, expected = (
        fw.compile(program.graph, backend=AMX, skip=skip).run(*program.feeds)["y"]
        for skip in ([], ["split_products"])
    )
    assert "split_attention" in str(fw.compile(program.graph, backend=AMX).graph) or make is product
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=2e-4)


def test_results_do_not_depend_on_the_threads():
    program = product(columns=200)
    one, three = (
        fw.compile(program.graph, backend=AMX, threads=n).run(*program.feeds) for n in (1, 3)
    )
    np.testing.assert_array_equal(one["y"], three["y"])


@pytest.mark.parametrize(
    ("named", "allowed", "chosen"),
    [("", True, "avx512bf16"), ("amx", True, "amx"), ("amx", False, "avx512bf16")],
)
def test_the_unit_is_used_if_it_is_named_and_linux_allows_it(named, allowed, chosen, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", named)
    features = frozenset(targets.TARGETS["amx"].features)
    with mock.patch.multiple(
        host,
        features=lambda: features,
        architecture=lambda: "x86_64",
        may_use_tiles=lambda: allowed,
    ):
        assert targets.current_target() == targets.TARGETS[chosen]
