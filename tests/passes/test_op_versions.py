"""A pass must be looked at again when an op that it relies on changes its meaning."""

from dataclasses import replace

import pytest

from fusewright.backends.cpu import CpuBackend
from fusewright.engine.compiler import built_in_passes
from fusewright.ir.op import OPS
from fusewright.passes.activations import GELU

PASSES = dict.fromkeys([*built_in_passes(), *CpuBackend().pipeline([])])


@pytest.mark.parametrize("step", PASSES, ids=lambda step: step.name)
def test_it_was_written_for_the_current_ops(step):
    assert step.outdated_ops() == []


def test_a_changed_op_is_noticed(monkeypatch):
    monkeypatch.setitem(OPS, "Erf", replace(OPS["Erf"], version=2))
    assert GELU.outdated_ops() == ["Erf"]
    assert replace(GELU, written_for="Erf@2 Gone").outdated_ops() == ["Gone"]
