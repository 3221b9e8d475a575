"""From text or a chat to token ids, and back. This needs the `generate` extra."""

from __future__ import annotations

import importlib
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.generate.folder import Folder
from fusewright.runtime.memory import give_back

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character are decoded as."""


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"Text needs the package {error.name}. Run: pip install 'fusewright[generate]'"
        ) from error


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        if (definition := folder.text("tokenizer.json")) is None:
            raise ModelError(
                f"{folder.name!r} has no tokenizer.json{folder.doubt}. Copy it there from the "
                "original model, or give token ids to Generator.tokens."
            )
        library = _extra("tokenizers")
        try:
            definition = json.dumps(json.loads(definition) | {"truncation": None, "padding": None})
            codec = library.Tokenizer.from_str(definition)
            self._codec = codec.compile() if hasattr(codec, "compile") else codec  # From 1.0 on.
        except Exception as error:  # The library raises nothing narrower.
            raise folder.damaged("tokenizer.json", error) from None
        del definition, codec
        give_back()  # Parsing takes more memory than the tokenizer keeps.
        self._config = folder.settings("special_tokens_map.json")
        self._config |= folder.settings("tokenizer_config.json")

    def encode(self, prompt: Prompt) -> list[int]:
        """Text as it is, or messages in the chat template, up to where the answer begins."""
        if isinstance(prompt, str):
            return self._ids(prompt, marked=True) or self._folder.token_ids("bos")[:1]
        return self._ids(self._rendered(prompt), marked=False)

    def _ids(self, text: str, *, marked: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"The prompt is not valid text ({error}). Give it in UTF-8.") from None
        return list(self._codec.encode(text, add_special_tokens=marked).ids)

    def token(self, text: str) -> int:
        known = self._codec.token_to_id(text) if text.isascii() else None
        if len(ids := self._ids(text, marked=False) if known is None else [known]) != 1:
            raise InputError(f"{text!r} is {len(ids)} tokens. Name one token to stop at.")
        return ids[0]

    @cached_property
    def template(self) -> str | None:
        found = self._folder.text("chat_template.jinja") or self._config.get("chat_template")
        if isinstance(found, list):
            named = (each for each in found if isinstance(each, dict))
            found = next((it.get("template") for it in named if it.get("name") == "default"), None)
        return found if isinstance(found, str) else None

    @cached_property
    def _renderer(self) -> Any:
        """A template comes with a download, so it runs in the sandbox."""
        if self.template is None:
            raise InputError(
                f"{self._folder.name!r} has no chat template. Give it a prompt of plain text."
            )
        sandbox = _extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda it, **how: json.dumps(
            it, **{"ensure_ascii": False} | how
        )
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda to: time.strftime(to))
        # These tags only mark the assistant's words, for training.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", self.template)
        return sandbox.from_string(source)

    def _rendered(self, messages: Any) -> str:
        listed = isinstance(messages, list | tuple) and len(messages) > 0
        if not listed or not all(isinstance(it, Mapping) and "role" in it for it in messages):
            raise InputError(
                "A prompt is a string, or a list of messages like {'role': 'user', 'content': "
                "'Hello'}. For token ids, use Generator.tokens."
            )
        tokens = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in self._config.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        given = {"messages": list(messages), "tools": None, "documents": None, **tokens}
        try:
            return str(self._renderer.render(given, add_generation_prompt=True))
        except (InputError, ModelError, UnsupportedError):
            raise
        except Exception as error:  # It is the model's code.
            raise ModelError(
                f"The chat template of {self._folder.name!r} failed ({type(error).__name__}: "
                f"{error}). Check the messages, or give a prompt of plain text."
            ) from None

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `tokens` as it comes, in whole characters.

        Whether a token starts with a space can depend on the one before it, so each piece is
        decoded behind the last one, and the first behind the end of `after`.
        """
        decode = self._codec.decode
        ends = (list(after[-count:]) for count in range(1, 9))
        shown = next((end for end in ends if decode(end)[:1] not in ("", UNFINISHED)), [])
        before, waiting, piece = decode(shown), [], ""
        for token in tokens:
            waiting.append(token)
            text = decode(shown + waiting)
            piece = text[len(before) :] if text.startswith(before) else decode(waiting)
            if piece and not piece.endswith(UNFINISHED):
                yield piece
                shown, before, waiting, piece = waiting, decode(waiting), [], ""
        if piece := piece.rstrip(UNFINISHED):
            yield piece


def _refuse(message: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {message}")
