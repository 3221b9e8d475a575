import pytest


@pytest.fixture(autouse=True, scope="session")
def _no_cache():
    """No test reads or fills the user's cache, and each compile runs the code under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEWRIGHT_CACHE", "off")
        yield
