import pytest

import fusewright as fw
from tests.generate.support import write_folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "decoder")


@pytest.fixture(scope="package")
def generator(tmp_path_factory):
    return fw.Generator(write_folder(tmp_path_factory.mktemp("decoder")), threads=1)
