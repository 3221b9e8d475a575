import importlib.util

import pytest

from tests.formats.paddle.oracle import Oracle


@pytest.fixture(scope="session", params=[".json", ".pdmodel"], ids=["pir", "legacy"])
def oracle(request, tmp_path_factory):
    if importlib.util.find_spec("paddle") is None:
        pytest.skip("needs paddlepaddle: pip install 'fusewright[paddle]'")
    started = Oracle(request.param, tmp_path_factory.mktemp("paddle") / "log")
    yield started
    started.close()
