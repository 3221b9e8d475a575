"""ONNX's node tests on the cpu back end. `pytest -s` prints the counts."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import fusewright as fw
from fusewright.compat import onnx_backend
from tests.compat.node_cases import all_cases, arrays, is_ordinary
from tests.conftest import THOROUGH
from tests.formats.models import parse

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
KNOWN = re.findall(r"^\| `(test_\S+)` \|", PAGE.read_text(), re.MULTILINE)
"""The wrong results that the docs list. A `*` stands for any text."""
SHARDS = 8


def outcome(case):
    prepared = onnx_backend.prepare(graph := fw.load(case.model), threads=1)
    for inputs, outputs in case.data_sets:
        for got, expected in zip(prepared.run(arrays(inputs)), arrays(outputs), strict=True):
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                return "wrong"
            close = np.allclose(got, expected, case.rtol, case.atol, equal_nan=True)
            if not (close if got.dtype.kind == "f" else np.array_equal(got, expected)):
                return "wrong"
    return "fallback" if "onnx_reference" in str(graph) else "own"


def sampled(cases):
    """Six cases of each op and every fourth beyond, but an eighth of those that spell an op out."""
    seen = Counter()
    for case in cases:
        spelled_out = "_expanded" in case.name
        seen[kind := spelled_out or case.model.graph.node[0].op_type] += 1
        if seen[kind] <= 6 or seen[kind] % (8 if spelled_out else 4) == 0:
            yield case


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests(shard):
    ordinary = filter(is_ordinary, all_cases())
    cases = list(ordinary if THOROUGH else sampled(ordinary))[shard::SHARDS]
    outcomes = {case.name: outcome(case) for case in cases}
    counts = Counter(outcomes.values())
    print(dict(counts))
    listed = re.compile("|".join(KNOWN).replace("*", ".*"))
    wrong = [name for name, result in outcomes.items() if result == "wrong"]
    assert [name for name in wrong if not listed.fullmatch(name)] == []
    assert counts["own"] + counts["fallback"] >= 0.95 * len(cases)
    assert counts["own"] >= 0.7 * len(cases)


def test_outputs_come_by_position_and_by_name():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    x = np.float32([1, -2])
    for inputs in (x, [x], {"x": x}):
        outputs = onnx_backend.run_model(model, inputs)
        assert outputs[0].tolist() == outputs["y"].tolist() == [-1, 2]
    with pytest.raises(fw.FusewrightError, match="Expected 1 inputs"):
        onnx_backend.run_model(model, [x, x])


def test_a_single_node_runs_in_the_opset_asked_for():
    node = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert onnx_backend.run_node(node, [np.ones(2)], opset_version=11)[0].shape == (1, 2)


def test_only_the_cpu_and_supported_ops_are_accepted():
    good, bad = (parse(f"g (float x) => (float y) {{ y = {op}(x) }}") for op in ("Neg", "my.Op"))
    assert onnx_backend.is_compatible(good)
    assert not onnx_backend.is_compatible(bad)
    with pytest.raises(fw.FusewrightError, match="no device 'CUDA'"):
        onnx_backend.prepare(good, "CUDA")
