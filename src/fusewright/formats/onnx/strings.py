"""The ops on strings. Their patterns are RE2's."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.formats.converters.importer import MICROSOFT
from fusewright.formats.onnx.numpy_forms import implements
from fusewright.ir.op import Array


def _pattern(text: str) -> Any:
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors = True, False
    return re2.compile(text, options)


def _padded(rows: Sequence[list[str]], shape: Sequence[int], fill: str) -> Array:
    width = max(map(len, rows), default=0)
    return np.array([row + [fill] * (width - len(row)) for row in rows], object).reshape(
        *shape, width
    )


def _matches(text: str, pattern: Any, least: int) -> list[str]:
    """After a match that is too short, the search goes on from its second letter."""
    tokens, start = [], 0
    while start <= len(text) and (found := pattern.search(text, start)):
        enough = len(found[0]) >= least
        tokens += [found[0]] * enough
        start = found.end() if enough else found.start() + 1
    return tokens


def _between(text: str, pattern: Any) -> list[str]:
    pieces, start = [], 0
    while start <= len(text) and (found := pattern.search(text, start)):
        pieces.append(text[start : found.start()])
        start = max(found.end(), found.start() + 1)
    return [*pieces, text[start:]]


@implements("Tokenizer", MICROSOFT)
def _tokenizer(
    x: Array,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Array:
    if list(separators) == [""] or (not separators and tokenexp == "."):
        rows = [list(text) for text in x.flat]
    elif separators:
        rows = [[text] for text in x.flat]
        for pattern in map(_pattern, separators):
            rows = [
                [p for text in row for p in _between(text, pattern) if len(p) >= mincharnum]
                for row in rows
            ]
    else:
        pattern = _pattern(tokenexp)
        rows = [_matches(text, pattern, mincharnum) for text in x.flat]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _padded(rows, x.shape, pad_value)


@implements("RegexFullMatch")
def _full_match(x: Array, *, pattern: str = "") -> Array:
    matches = _pattern(pattern).fullmatch
    return np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)


@implements("StringConcat")
def _concatenated(x: Array, y: Array) -> Array:
    return np.asarray(x + y, object)


@implements("StringSplit")
def _split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    """Without a delimiter it splits at runs of spaces. Tabs and the like are letters."""

    def pieces(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, maxsplit) if text else []
        text, most = text.strip(" "), max(maxsplit, 0)
        return [] if not text else re.split(" +", text, maxsplit=most) if maxsplit else [text]

    rows = list(map(pieces, x.flat))
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)


def _lower(text: str) -> str:
    """Letter by letter, as C's locales do it. Python would look at a sigma's neighbours."""
    return "".join(letter.lower()[0] for letter in text)


def _upper(text: str) -> str:
    """A letter whose capital is several letters, as that of ß is, stays."""
    return "".join(big if len(big := letter.upper()) == 1 else letter for letter in text)


@implements("StringNormalizer")
def _normalized(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ValueError(f"its input must have shape [C] or [1, C], not {list(x.shape)}")
    cases: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}
    change, key = cases[case_change_action], cases["NONE" if is_case_sensitive else "LOWER"]
    stops = set(map(key, stopwords))
    kept = [change(word) for word in x.flat if key(word) not in stops] or [""]
    return np.array(kept, object).reshape(*x.shape[:-1], -1)
