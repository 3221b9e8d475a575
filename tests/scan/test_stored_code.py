"""`verify` on an engine file checks the code that is in it."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu.codegen import vector_math
from tests.engine.stored_models import no_new_code, ramp


def model():
    b = fw.extend.Builder()
    weights = np.sin(999 * ramp(96, 96)) / 9
    return b.finish(b.Tanh(b.MatMul(b.input("x", "float32", ["n", 96]), weights)))


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"skip": ["fuse_epilogues"]}])
def test_a_good_file_passes_without_compiling(tmp_path, options):
    fw.compile(model(), **options).save(path := tmp_path / "m.fwe")
    with no_new_code():
        report = fw.verify(path)
    assert report.ok and report.stored and "stored code agrees" in str(report)


def test_a_file_whose_code_is_wrong_fails(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(vector_math, "tanh", lambda x: x)
        fw.compile(model()).save(path := tmp_path / "m.fwe")
    report = fw.verify(path, out=tmp_path)
    assert (report.verdict, report.culprit.kind) == ("fault", "file")
    assert "Compile it again" in str(report) and "--skip" not in str(report)
    afresh = fw.verify(path, skip=["gelu"])
    assert afresh.ok and not afresh.stored


def test_a_wrong_input_is_the_users_error(tmp_path):
    fw.compile(model()).save(path := tmp_path / "m.fwe")
    with pytest.raises(fw.FusewrightError, match="96"):
        fw.verify(path, {"x": np.ones((1, 5), np.float32)})
