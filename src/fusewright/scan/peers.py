"""Running a model on another engine with nothing of ours in between."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusewright.backends.peer import Peer
from fusewright.scan.program import Feed, Program


def open_as_is(peer: Peer, program: Program, threads: int) -> Callable[[Feed], dict[str, Any]]:
    """A model that came as ONNX goes to the engine unread, so that our reader is checked too."""
    with tempfile.TemporaryDirectory(prefix="fusewright-", ignore_cleanup_errors=True) as folder:
        file = program.onnx_file or Path(folder, "model.onnx")
        if not program.onnx_file:
            file.write_bytes(program.onnx.SerializeToString())
        session = peer.open(file, {}, threads)
    return lambda feed: dict(zip(program.graph.outputs, session(feed), strict=True))
