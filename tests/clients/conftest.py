"""Libraries that import onnxruntime, with nothing changed but a call of `install()`.

Optimum needs older packages than the other tests. .ci/run gives it an environment of its own.
"""

import warnings

import huggingface_hub
import pytest

from fusewright.backends.peers import imports
from fusewright.compat.onnxruntime import install


@pytest.fixture(scope="module")
def installed():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "onnxruntime was imported before")
        install()
    yield
    imports._exchange("onnxruntime", imports._DISPLACED.pop("onnxruntime"))


@pytest.fixture
def download():
    def fetched(repo, file):
        try:
            return huggingface_hub.hf_hub_download(repo, file)
        except Exception as error:
            pytest.skip(f"{repo} cannot be downloaded ({type(error).__name__})")

    return fetched
