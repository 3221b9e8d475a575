"""Our engines and the peers side by side, on one model and the same data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fusewright.backends.peers.peer import Peer
from fusewright.engine.engine import Engine
from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.measure.timing import AS_IT_COMES, Times, find_peer, open_peer, race, timed
from fusewright.scan.peers import file_for_peers, require_safe
from fusewright.scan.program import Program

OURS = "fusewright"
PEERS = ("onnxruntime", "openvino")


@dataclass
class Contest:
    """What was measured of each engine, by the engine's name."""

    times: dict[str, Times] = field(default_factory=dict)
    outputs: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    start_seconds: dict[str, float] = field(default_factory=dict)
    """How long each peer took to read and compile the model."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why a peer did not take part."""


def hold_contest(
    engines: Mapping[str, Engine],
    peers: Mapping[str, Peer],
    program: Program,
    threads: int,
    seconds: float,
    announce: Callable[[str], None],
) -> Contest:
    """Time each for `seconds`, on the first inputs of `program`, whose model the peers get."""
    contest, inputs = Contest(), program.feeds[0]
    contest.outputs = {name: engine.run(inputs) for name, engine in engines.items()}
    calls: dict[str, Callable[[], object]] = {
        name: partial(engine.run, inputs) for name, engine in engines.items()
    }
    for name, peer in peers.items():
        announce(f"Starting {name}")
        try:
            require_safe(peer, program)
            with file_for_peers(program) as file:
                session, took = timed(partial(open_peer, peer, file, inputs, threads))
            contest.outputs[name] = dict(zip(program.graph.outputs, session(inputs), strict=False))
        except FusewrightError as error:
            contest.failures[name] = str(error)
        else:
            contest.start_seconds[name], calls[name] = took, partial(session, inputs)
    contest.times = race(calls, seconds, announce)
    return contest


def named_peers(names: Iterable[str]) -> dict[str, Peer]:
    """OpenVINO takes part twice: in float32, and as it comes."""
    twice = {"openvino": ("openvino", AS_IT_COMES)}
    return {each: find_peer(each) for name in names for each in twice.get(name, (name,))}


def installed_peers() -> dict[str, Peer]:
    peers = {}
    for name in PEERS:
        with contextlib.suppress(UnsupportedError):
            peers[name] = find_peer(name)
    return peers
