"""Following a decoder over several steps, where random caches and masks would show little."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusewright.engine.api import compile
from fusewright.engine.engine import Engine
from fusewright.engine.shapes import Shapes
from fusewright.errors import FusewrightError
from fusewright.generate.decoder import IDS, Decoder, caches_of
from fusewright.ir.graph import Graph
from fusewright.scan.blame import Culprit
from fusewright.scan.program import Config, Feed
from fusewright.scan.report import Report
from fusewright.scan.trial import Judge

TOKENS = (9, 1, 1, 3)
"""In each step: a prompt, single tokens, and several on top of a cache."""


def decoding_steps(graph: Graph, given: Feed, shapes: Shapes | None, seed: int = 0) -> list[Feed]:
    """The inputs of each step, with the caches that the reference made in the one before.

    There are none unless `graph` is a decoder that takes such steps, and at most a prompt is given.
    """
    if not (carry := caches_of(graph)) or given.keys() - {IDS}:
        return []
    try:
        decoder, random = Decoder(graph), np.random.default_rng(seed)
        counts = (min(count, decoder.most_at_once) for count in TOKENS)
        tokens = [random.integers(decoder.vocabulary, size=count).tolist() for count in counts]
        if given:
            if (prompt := np.asarray(given[IDS])).dtype.kind != "i" or prompt.shape[:-1] != (1,):
                return []
            tokens[0] = prompt[0].tolist()
        reference = compile(graph, backend="reference", passes=(), shapes=shapes)
        caches = reference.stream(carry=carry)._zeros(decoder.feed(tokens[0], 0))
        feeds: list[Feed] = []
        for number, ids in enumerate(tokens):
            feeds.append(decoder.feed(ids, sum(map(len, tokens[:number]))) | caches)
            outputs = reference.run(feeds[-1])
            caches = {name: outputs[output] for output, name in carry.items()}
    except (FusewrightError, ValueError):
        return []
    return feeds


def with_stream_checked(
    report: Report, engine: Engine, graph: Graph, steps: Sequence[Feed], config: Config
) -> Report:
    """A stream has ways of its own with a cache, and must give what plain runs give."""
    carry = caches_of(graph)
    stream, caches = engine.stream(carry=carry), {n: steps[0][n] for n in carry.values()}
    for number, step in enumerate(steps):
        fed = {name: array for name, array in step.items() if name not in caches}
        expected = engine.run(feed := fed | caches)
        caches = {name: expected.pop(output) for output, name in carry.items()}
        try:
            verdict, problem = Judge(graph, feed, expected, config)(stream.run(fed))
        except FusewrightError as error:
            verdict, problem = "error", f"{type(error).__name__}: {error}"
        if verdict not in ("ok", "rounding"):
            culprit = Culprit("stream", f"step {number}", (), problem)
            return replace(report, verdict="fault", culprit=culprit)
    return report
