"""Inputs that are not quite what the model declares."""

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.extend import Builder


def echo(dtype, shape=("n",), **options):
    b = Builder()
    return fw.compile(b.finish(b.input("x", dtype, shape)), backend="reference", **options)


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (np.float32, np.array([0.1, 1e-60, -np.inf, np.nan]), [0.1, 0, -np.inf, np.nan]),
        (np.float32, [1, 2.5, True], [1, 2.5, 1]),
        (np.float32, np.array([1.5], ml_dtypes.bfloat16), [1.5]),
        (np.float16, np.array([65504.0], ">f8"), [65504]),
        (ml_dtypes.bfloat16, np.array([0.5]), [0.5]),
        (np.int64, np.array([-7], np.int32), [-7]),
        (np.int64, np.array([True, False]), [1, 0]),
        (np.int64, [2**62 + 1], [2**62 + 1]),
        (np.int32, [3.0], [3]),
        (np.uint8, np.array([255]), [255]),
        (bool, [0, 1], [False, True]),
        (np.int64, [], []),
    ],
)
def test_only_precision_is_lost(dtype, given, expected):
    result = echo(dtype).run({"x": given})["y"]
    np.testing.assert_array_equal(result, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "given", "complaint"),
    [
        (np.float32, np.array([0, 1e39]), r"cannot hold the value 1e\+39 at \[1\]"),
        (np.float32, [-1e300], "cannot hold"),
        (np.float16, [70000], "cannot hold the value 70000"),
        (np.int32, np.array([2**31]), "cannot hold"),
        (np.int64, np.array([2**63], np.uint64), "cannot hold"),
        (np.int64, [0.5], "cannot hold"),
        (np.int64, [float("nan")], "cannot hold"),
        (np.uint8, [-1], "cannot hold"),
        (bool, [2], "cannot hold"),
        (np.float32, np.array([255], np.uint8), "expected dtype float32, got uint8"),
        (np.float32, np.array([1j]), "got complex128"),
        (np.float32, ["1.5"], "got list of <U3"),
    ],
)
def test_a_value_that_would_change_is_refused(dtype, given, complaint):
    with pytest.raises(fw.FusewrightError, match=f"'x'.*{complaint}"):
        echo(dtype).run({"x": given})


@pytest.mark.parametrize(
    ("declared", "given", "advice"),
    [
        (["n", 3, "h", "w"], (2, 8, 6, 3), "like NHWC, and the model takes NCHW"),
        ([1, 8, 6, 3], (1, 3, 8, 6), "like NCHW, and the model takes NHWC"),
        ([1, 3, 8, 6], (8, 6, 3), "like HWC, and the model takes NCHW"),
        ([1, 2, 4, 5, 6], (1, 4, 5, 6, 2), "like NDHWC"),
        (["n", 3, 8, 6], (3, 8, 6), "no batch axis"),
    ],
)
def test_another_layout_is_named_with_a_remedy_that_works(declared, given, advice):
    engine, x = echo("f", declared), np.zeros(given, np.float32)
    with pytest.raises(fw.FusewrightError, match=advice):
        echo("f", declared, shapes={"x": given})
    with pytest.raises(fw.FusewrightError, match=advice) as error:
        engine.run({"x": x})
    remedy = str(error.value).rpartition("pass ")[2].rstrip(".")
    assert engine.run({"x": eval(remedy, {"x": x})})["y"].size == x.size


def test_a_shape_that_is_simply_wrong_gets_no_such_advice():
    with pytest.raises(fw.FusewrightError, match=r"must be 3, not 4\.$"):
        echo("f", [1, 3, 8, 8]).run({"x": np.zeros((1, 4, 8, 8))})


@pytest.mark.parametrize("text", ["1x3x8x6", "1,3,8,6", "[1, 3, 8, 6]", "(1, 3, 8, 6)"])
def test_a_shape_may_be_text(text):
    assert echo("f", "nchw", shapes={"x": text}).inputs[0].shape == (1, 3, 8, 6)
