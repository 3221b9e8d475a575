"""Calling the command in this process."""

import json
from functools import cache
from unittest import mock

from typer.main import get_command
from typer.testing import CliRunner

from fusewright.cli import app

_built_once = cache(get_command)


def call(*arguments, status=0):
    """Building the parser again would take longer than most of these calls do."""
    with mock.patch("typer.testing._get_command", _built_once, create=True):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    return json.loads(call(*arguments, "--json", status=status).stdout)
