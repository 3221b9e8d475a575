"""`Generator`: a decoder, its cache and its tokenizer."""

from __future__ import annotations

import operator
import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np

from fusewright.engine.api import compile
from fusewright.engine.engine import Engine
from fusewright.errors import InputError
from fusewright.generate.decoder import LOGITS, Decoder
from fusewright.generate.folder import Folder
from fusewright.generate.last_row import with_last_row
from fusewright.generate.sampling import Sampler, whole_number
from fusewright.generate.text import Prompt, Tokenizer
from fusewright.ir import dims
from fusewright.ir.op import Array
from fusewright.runtime.memory import give_back

Stop: TypeAlias = Iterable[int | str] | int | str | None

CHUNK = 256
"""A prompt is read this many tokens at a time, which bounds the memory for activations."""


class Generator:
    """Generates text with a decoder-only model: a folder, an .onnx file in one, or hf://owner/repo.

    `options` are those of `compile`. What a prompt shares with the start of the last call's tokens
    is not computed again. Calls that overlap, in threads or not, get a cache each.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, threads: int | None = None, **options: Any
    ) -> None:
        self._folder = Folder(model)
        self._context = self._folder.context or dims.MAX_SIZE
        self._decoder, self._engine = _compiled(self._folder, threads=threads, **options)
        give_back()
        self._idle: deque[_Sequence] = deque(maxlen=1)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    def tokens(
        self,
        ids: Iterable[int],
        *,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
    ) -> Iterator[int]:
        """The tokens that follow `ids`, until `max_tokens`, a full context or a stop token.

        At temperature 0 each is the likeliest. `stop` holds tokens, as ids or as text, and is by
        default the model's own. The stop token itself is left out.
        """
        prompt = self._checked(ids, "The prompt")
        if not prompt:
            raise InputError("The prompt is empty. Give at least one token.")
        if len(prompt) > self._context:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, and the model's context holds "
                f"{self._context}. Shorten it."
            )
        count = min(whole_number("max_tokens", max_tokens, 0), self._context + 1 - len(prompt))
        sampler = Sampler(temperature, top_k, top_p, seed)
        return self._following(prompt, count, sampler, self._stops(stop))

    def text(
        self,
        prompt_or_messages: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
    ) -> Iterator[str]:
        """As `tokens`, in pieces of text that never split a character.

        A string is continued as it is. A list of messages goes through the model's chat template.
        """
        ids = self._tokenizer.encode(prompt_or_messages)
        how: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        tokens = self.tokens(ids, max_tokens=max_tokens, seed=seed, stop=stop, **how)
        return self._tokenizer.pieces(tokens, ids if isinstance(prompt_or_messages, str) else ())

    def _checked(self, ids: Any, what: str) -> list[int]:
        if isinstance(ids, np.ndarray) and ids.shape[:-1] == (1,):
            ids = ids[0]
        try:
            tokens = list(map(operator.index, ids))
        except TypeError:
            raise InputError(
                f"{what} must be one list of whole numbers. For text, use Generator.text."
            ) from None
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._decoder.vocabulary:
                raise InputError(
                    f"{what} holds the id {token}, and the model's vocabulary has the ids 0 to "
                    f"{self._decoder.vocabulary - 1}. Use the model's own tokenizer."
                )
        return tokens

    def _stops(self, stop: Stop) -> set[int]:
        if stop is None:
            return set(self._folder.token_ids("eos"))
        several = stop if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        ids = [self._tokenizer.token(it) if isinstance(it, str) else it for it in several]
        return set(self._checked(ids, "`stop`"))

    def _following(
        self, prompt: list[int], count: int, sampler: Sampler, stops: set[int]
    ) -> Iterator[int]:
        try:
            sequence = self._idle.pop()
        except IndexError:
            sequence = _Sequence(self._engine, self._decoder)
        try:
            new = sequence.rewind(prompt)
            for _ in range(count):
                if (token := sampler(sequence.extend(new))) in stops:
                    return
                yield token
                new = [token]
        finally:
            self._idle.append(sequence)


def _compiled(folder: Folder, **options: Any) -> tuple[Decoder, Engine]:
    """Nothing that this returns keeps the file's weights alive."""
    graph = folder.graph()
    decoder = Decoder(graph)
    engine = compile(with_last_row(graph, LOGITS, decoder.carry), **options)
    engine._recipe = None
    return decoder, engine


class _Sequence:
    """A stream, and the tokens that it has seen.

    After an interrupt it may have seen more, which does no harm: each use starts with `rewind`.
    """

    def __init__(self, engine: Engine, decoder: Decoder) -> None:
        self._stream, self._decoder = engine.stream(carry=decoder.carry), decoder
        self._chunk = min(CHUNK, decoder.most_at_once)
        self._ids: list[int] = []

    def rewind(self, prompt: list[int]) -> list[int]:
        """Go back to what is shared with `prompt`. Returns its rest, of one token at least."""
        same = map(operator.eq, self._ids, prompt[:-1] if self._decoder.rewinds else ())
        shared = sum(takewhile(bool, same))
        del self._ids[shared:]
        if shared:
            self._stream._cut(shared)
        else:
            self._stream.reset()
        return prompt[shared:]

    def extend(self, new: list[int]) -> Array:
        """The logits of the token after `new`. A model without a cache reads all again."""
        if not self._decoder.carry:
            self._ids += new
            outputs = self._stream.run(self._decoder.feed(self._ids, 0))
        for start in range(0, len(new), self._chunk) if self._decoder.carry else ():
            chunk = new[start : start + self._chunk]
            outputs = self._stream.run(self._decoder.feed(chunk, len(self._ids)))
            self._ids += chunk
        return np.asarray(outputs[LOGITS]).reshape(-1)
