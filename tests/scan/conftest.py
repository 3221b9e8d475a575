import pytest


@pytest.fixture(autouse=True)
def failures(tmp_path, monkeypatch):
    """Where the failures that these tests provoke are written."""
    monkeypatch.setenv("FUSEWRIGHT_SCAN_OUT", str(tmp_path / "failures"))
    monkeypatch.delenv("FUSEWRIGHT_SCAN_PROFILE", raising=False)
    monkeypatch.delenv("FUSEWRIGHT_SCAN_SEED", raising=False)
    return tmp_path / "failures"
