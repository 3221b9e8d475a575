"""What a decoder's inputs and outputs mean. Exporters agree on their names."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.ir import dims
from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import Array

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
_RANKS = {IDS: 2, MASK: 2, POSITIONS: 2}


def caches_of(graph: Graph) -> dict[str, str]:
    """Each output present..., with the input past... that it becomes."""
    inputs = {value.name for value in graph.inputs}
    return {
        output: name
        for output in graph.outputs
        for past in ("past_key_values", "past")
        if output.startswith("present") and (name := past + output[len("present") :]) in inputs
    }


class Decoder:
    """The interface of a decoder-only model. It holds nothing of the graph."""

    def __init__(self, graph: Graph) -> None:
        self.carry = caches_of(graph)
        inputs = {value.name: value for value in graph.inputs}
        fed = inputs.keys() - self.carry.values() - graph.defaults.keys()
        if strange := sorted(name for name in fed if _RANKS.get(name) != inputs[name].rank):
            raise _no_decoder(f"it takes {', '.join(repr(inputs[name]) for name in strange[:3])}")
        if IDS not in fed:
            raise _no_decoder(f"it has no input {IDS!r}")
        logits = graph.outputs.get(LOGITS)
        if not logits or logits.rank != 3 or not isinstance(logits.shape[-1], int):
            raise _no_decoder(f"it has no output {LOGITS!r} of shape [batch, tokens, vocabulary]")
        self.vocabulary: int = logits.shape[-1]
        fewest, self.most_at_once = dims.bounds(inputs[IDS].shape[1])
        if fewest > 1:
            raise _no_decoder(f"it takes no fewer than {fewest} tokens at a time")
        self.rewinds = all(_keeps_all(inputs[n], graph.outputs[y]) for y, n in self.carry.items())
        """Whether cutting the caches back undoes the tokens that were fed last."""
        self._dtypes = {name: inputs[name].dtype for name in fed}
        self._tables: tuple[int, Array, Array] = self._tables_for(0)

    def _tables_for(self, length: int) -> tuple[int, Array, Array]:
        ones = np.ones((1, length), self._dtypes.get(MASK, bool))
        return length, ones, np.arange(length, dtype=self._dtypes.get(POSITIONS))[None]

    def feed(self, ids: Sequence[int], past: int) -> dict[str, Array]:
        """The inputs other than the caches, for `ids` that follow `past` positions."""
        (length, ones, counting), total = self._tables, past + len(ids)
        if total > length:
            _, ones, counting = self._tables = self._tables_for(2 * total)
        feed = {IDS: np.array([ids], self._dtypes[IDS])}
        if MASK in self._dtypes:
            feed[MASK] = ones[:, :total]
        if POSITIONS in self._dtypes:
            feed[POSITIONS] = counting[:, past:total]
        return feed


def _keeps_all(past: Value, present: Value) -> bool:
    """Not so a recurrent state, or a cache that the model trims to a window."""
    return any(
        dims.symbol_in(before)
        and after != before
        and dims.bounds(after)[1] >= dims.bounds(before)[1]
        for before, after in zip(past.shape[1:], present.shape[1:], strict=False)
    )


def _no_decoder(why: str) -> UnsupportedError:
    return UnsupportedError(
        f"This is no decoder-only model of a known form: {why}. Export it with Optimum's task "
        "text-generation-with-past or with onnxruntime-genai's builder, or drive it with "
        "engine.stream."
    )
