"""The examples run as they are, and use the public interface alone."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "says"),
    [("custom_pass.py", "softsign.spelled_out"), ("custom_backend.py", "gap (not implemented)")],
)
def test_example(name, says, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert says in capsys.readouterr().out
    assert set(re.findall(r"fusewright\.\w+", (EXAMPLES / name).read_text())) == {
        "fusewright.extend"
    }
