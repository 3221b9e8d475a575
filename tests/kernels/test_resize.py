"""An enlarged image that ends channels-first is transposed while it is small."""

import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.formats.converters.resampling import DEFAULTS
from tests.kernels.support import runs, scan_kernels


def resized(b, x, sides, **attrs):
    layout = {"shape": [*x.shape[:2], *sides], "scales": [None] * 4, "regions": [(0, 1)] * 4}
    return b.Resize(x, **layout, **DEFAULTS | attrs)


@st.composite
def images(draw):
    b = scan.ProgramBuilder()
    x = b.data(["n", draw(st.sampled_from([9, 1, 21])), "h", 9])
    sides = x.shape[2] * draw(st.sampled_from([2, 3, 1])), draw(st.sampled_from([18, 37, 4]))
    coordinates = draw(st.sampled_from(["half_pixel", "align_corners", "asymmetric"]))
    mode = draw(st.sampled_from(["linear", "nearest", "cubic"]))
    y = resized(b, x, sides, mode=mode, coordinate_transformation_mode=coordinates)
    perm = draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2)]))
    return b.program(b.Transpose(y, perm=perm), runs(n=[1, 2, 0], h=[9, 1, 4]))


def test_images():
    scan_kernels(images())


@pytest.mark.parametrize(("lines", "early"), [(64, True), (15, False)])
def test_where_the_transpose_goes(lines, early):
    b = scan.ProgramBuilder()
    x = b.Transpose(b.data([1, 8, 8, 21]), perm=(0, 3, 1, 2))
    graph = fw.compile(b.finish(resized(b, x, (lines, 64), mode="linear"))).graph
    sizes = [node.output.size for node in graph.walk() if node.op.name == "Transpose"]
    assert sizes == [21 * 64 * (1 if early else lines)]
