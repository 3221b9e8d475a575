"""`verify` follows a decoder over several steps."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.engine.stream import Stream
from fusewright.extend import op, rewrite_pass, rule
from fusewright.scan.decoding import decoding_steps
from tests.cli.support import call
from tests.generate.support import decoder

KEYS = "past_key_values.0.key"


def test_each_step_gets_the_cache_of_the_last():
    graph = fw.load(decoder())
    steps = decoding_steps(graph, {"input_ids": [[4, 5]]}, None)
    assert steps[0]["input_ids"].tolist() == [[4, 5]]
    assert [step[KEYS].shape[1] for step in steps] == [0, 2, 3, 4]
    assert [step["position_ids"].tolist() for step in steps[2:]] == [[[3]], [[4, 5, 6]]]
    assert np.array_equal(steps[3][KEYS][:, :2], steps[1][KEYS]) and steps[1][KEYS].any()
    assert decoding_steps(graph, steps[1], None) == []
    assert decoding_steps(graph, {}, {"input_ids": (2, 2)}) == []


def test_a_right_decoder_agrees(folder):
    assert fw.verify(folder, {"input_ids": [[1, 2, 3]]}).verdict == "agrees"
    assert "Followed the decoder over 4 steps" in call("verify", folder).stdout


def test_a_fault_that_needs_a_cache_is_found(tmp_path):
    @rule(op("Concat", "past", "new"))
    def swapped(b, root, past, new):
        return b.Concat(new, past, **root.attrs) if past.name == KEYS else None

    report = fw.verify(decoder(), passes=[rewrite_pass("swap", [swapped])], out=tmp_path)
    assert (report.verdict, report.culprit.name) == ("fault", "swap")


def test_a_stream_that_loses_its_cache_is_found(monkeypatch):
    def forgetful(stream, inputs, run=Stream.run):
        outputs = run(stream, inputs)
        stream._cut(1)
        return outputs

    monkeypatch.setattr(Stream, "run", forgetful)
    report = fw.verify(decoder())
    assert (report.verdict, report.culprit.kind) == ("fault", "stream")
    assert "a stream differs in step 1" in str(report)


def test_other_inputs_are_still_required_in_full():
    with pytest.raises(fw.FusewrightError, match="is missing"):
        fw.verify(decoder(), {"position_ids": [[0]]})
