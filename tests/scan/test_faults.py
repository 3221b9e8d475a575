"""The checks can fail: a `ci` scan catches each planted fault, and `verify` names its culprit."""

import importlib
import itertools

import numpy as np
import pytest

import fusewright as fw
from fusewright.scan import ScanFailure, harness
from fusewright.scan.blame import find_culprit
from fusewright.scan.trial import Judge, reference_outputs
from tests.scan.faults import FAULTS
from tests.scan.generated import trials


def of_kind(*kinds):
    return [name for name, fault in FAULTS.items() if fault.kind in kinds]


@pytest.mark.parametrize("name", of_kind("pass"))
def test_a_fault_in_a_pass(name, monkeypatch):
    fault = FAULTS[name]
    test, *arguments = fault.scan.split(":")
    file, function = test.split(".")
    scan = getattr(importlib.import_module(f"tests.passes.test_{file}"), function)
    with monkeypatch.context() as patch:
        patch.setattr(harness, "SHRINK_STEPS", 0)
        fault.plant(patch)
        with pytest.raises(ScanFailure) as caught:
            scan(*arguments)
        model = caught.value.folder / "model.onnx"
        feeds = [dict(np.load(path)) for path in sorted(model.parent.glob("inputs*.npz"))]
        report = fw.verify(model, feeds, rtol=1e-5)
        assert report.verdict == "fault"
        assert (report.culprit.kind, report.culprit.name) == ("pass", fault.culprit)
        assert report.nodes and report.skip == [fault.culprit]
    assert fw.verify(model, feeds, rtol=1e-5).verdict == "agrees"


@pytest.mark.parametrize("name", of_kind("kernel", "kernels"))
def test_a_fault_in_the_kernels(name, monkeypatch):
    fault = FAULTS[name]
    with monkeypatch.context() as patch:
        fault.plant(patch)
        trial = next((t for _, t in trials(fault.scan) if t.verdict == "mismatch"), None)
        assert trial, "the scan missed it"
        program, config = trial.program, trial.config
        options = {n: getattr(config, n) for n in ("backend", "skip", "shapes", "threads", "rtol")}
        report = fw.verify(program.model, program.feeds, **options)
    ops = {node.name: node.op_type for node in program.model.graph.node}
    assert report.verdict == "fault" and report.culprit.kind == fault.kind
    assert fault.culprit in {ops[node] for node in report.nodes}
    assert fw.verify(program.model, program.feeds, **options).verdict == "agrees"


@pytest.mark.parametrize(
    "pattern", ["between_convolutions", "views", "attention", "sizes_from_data"]
)
def test_a_right_kernel_is_not_accused(pattern):
    for _, trial in itertools.islice(trials(pattern), 5):
        program = trial.program
        judge = Judge(program.graph, program.feeds[0], reference_outputs(program)[0], trial.config)
        assert find_culprit(trial, judge) is None
