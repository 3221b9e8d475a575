"""`fusewright scan`, and its worker processes."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app
from fusewright.scan import reduction
from fusewright.scan.survey import Survey
from tests.scan.doubles import Dying


def test_a_crash_is_a_finding_and_the_scan_goes_on(failures, monkeypatch):
    # Every step of shrinking starts a process, so a busy machine would run into the time limit.
    monkeypatch.setattr(reduction, "time", SimpleNamespace(monotonic=lambda: 0))
    survey = Survey(Dying(), patterns=["widened_before_product", "casts"])
    kinds = {"MatMul" in survey.case(n)[0].graph.op_types(): n for n in range(20, -1, -1)}
    survey.run([kinds[True], kinds[False]], failures)
    assert survey.verdicts == {"crash": 1, "ok": 1}
    (finding,) = survey.findings
    assert finding.ops == ("MatMul",) and "Killed" in finding.problem
    assert "MatMul" in fw.load(finding.folder).op_types()


def test_a_hang_is_a_finding(failures):
    survey = Survey(Dying(hang=True), patterns=["gemm"])
    number = next(n for n in range(20) if "MatMul" in survey.case(n)[0].graph.op_types())
    survey.run([number], failures, timeout=0.1)
    assert [finding.verdict for finding in survey.findings] == ["hang"]


def test_the_command_reports_what_fired():
    result = CliRunner().invoke(app, ["scan", "-n", "4", "-j", "2", "--pattern", "gemm", "--json"])
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert report["verdicts"] == {"ok": 4} and report["findings"] == []
    assert report["fired"]["lower.pack_matmul"] and "gelu.erf_form" in report["never_fired"]


def test_the_command_scans_a_peer_and_exits_with_1_on_a_finding(failures):
    pytest.importorskip("onnxruntime")
    words = ["scan", "-n", "8", "--pattern", "large_mean", "--backend", "onnxruntime"]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == ("No findings" not in result.stdout) == failures.exists()
    assert "8 graphs of seed 0 on onnxruntime" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--pattern", "nope"], "no pattern 'nope'"), (["--backend", "nope"], "no back end 'nope'")],
)
def test_bad_options(words, message):
    result = CliRunner().invoke(app, ["scan", *words])
    assert result.exit_code == 2 and message in result.output
