"""ONNX's node tests on the cpu back end. `pytest -s` prints the counts."""

from collections import Counter
from fnmatch import fnmatchcase

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.runner import Runner

import fusewright as fw
from fusewright.compat import onnx_backend
from tests.compat.node_cases import UNFAIR, all_cases, allow_for_another_onnx, arrays, fair_cases
from tests.conftest import THOROUGH
from tests.formats.models import in_onnxruntime, parse

SHARDS = 8


def outcome(case):
    prepared = onnx_backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        if not passes(case, prepared.run(arrays(inputs)), arrays(outputs)):
            return "outside the tolerance"
    return "passes"


def passes(case, got, expected):
    """By the rules of ONNX's own runner, which does not count a sequence's tensors."""
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, list):
            if len(ours) != len(theirs) or not passes(case, ours, theirs):
                return False
            continue
        try:
            Runner.assert_similar_outputs([theirs], [ours], case.rtol, case.atol)
        except AssertionError:
            return False
        if theirs.dtype.kind in "iu" and not np.array_equal(ours, theirs):
            return False
    return True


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
    cases = list(fair_cases() if THOROUGH else sampled(fair_cases()))[shard::SHARDS]
    outcomes = {case.name: outcome(case) for case in cases}
    print(dict(Counter(outcomes.values())))
    failures = [name for name, result in outcomes.items() if result != "passes"]
    allow_for_another_onnx(failures)
    assert cases and not failures


@pytest.mark.parametrize("pattern", UNFAIR)
def test_an_unfair_case_expects_what_its_graph_does_not_give(pattern):
    """The `reference` back end works each node out in float64, and rounds it once."""
    cases = [case for case in all_cases() if fnmatchcase(case.name, pattern)]
    allow_for_another_onnx([] if cases else [pattern])
    assert cases
    for case in cases:
        inputs, expected = map(arrays, case.data_sets[0])
        right = onnx_backend.run_model(case.model, inputs, backend="reference")
        if "pool" in pattern:
            right = in_onnxruntime(case.model, {case.model.graph.input[0].name: inputs[0]})
        assert not passes(case, right, expected)
        assert passes(case, onnx_backend.run_model(case.model, inputs), right)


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
