"""Resize's expansion against its reference, in every mode."""

import numpy as np
import pytest

from fusewright.formats.converters.resampling import DEFAULTS, scaled_length
from fusewright.ir.builder import Builder, expansion
from fusewright.ops.evaluator import evaluate
from fusewright.ops.resize import COORDINATE_MODES, NEAREST_MODES


def resize(shape, scales, *, exact=True, **attrs):
    b = Builder()
    x = b.input("x", np.float32, shape)
    sizes = list(map(scaled_length, x.shape, scales))
    attrs = DEFAULTS | {"regions": [(0, 1)] * x.rank} | attrs
    return b.finish(
        b.Resize(x, shape=sizes, scales=[s if exact else None for s in scales], **attrs)
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("coordinates", COORDINATE_MODES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_expansion_equals_the_reference(mode, coordinates, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((5, 2, 7)).astype(np.float32)
    first, last = rng.choice([0.25, 0.6, 1.5, 2, 3], 2).tolist()
    cropped = [(-0.1, 0.8), (0, 1), (0.25, 1.2)]
    graph = resize(
        ("h", 2, "w") if seed % 2 else x.shape,
        (first, 1, last),
        exact=rng.random() < 0.5,
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=NEAREST_MODES[seed // 2],
        antialias=int(rng.integers(2)),
        exclude_outside=int(rng.integers(2)),
        regions=cropped if "crop" in coordinates else [(0, 1)] * 3,
    )
    (got,), (expected,) = evaluate(expansion(graph.nodes[0]), [x]), evaluate(graph, [x])
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("exact", [True, False])
def test_nearest_repeats_elements_only_where_that_is_the_same(exact):
    plain, up = (
        expansion(resize(("h",), (2,), exact=exact, nearest_mode=mode).nodes[0]).op_types()
        for mode in ("round_prefer_floor", "ceil")
    )
    assert plain == ["Reshape", "Expand", "Reshape"]
    assert "Gather" in up
