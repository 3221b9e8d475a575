"""A decoder's folder, as Optimum or onnxruntime-genai's builder writes it, here or on the Hub."""

from __future__ import annotations

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from fusewright.errors import InputError, ModelError
from fusewright.formats import hub
from fusewright.formats.folders import files_in
from fusewright.formats.onnx import files, reader
from fusewright.ir.graph import Graph

_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")


class Folder:
    """`model` is a folder, or an ONNX file in one. Either may be hf://owner/repo/..."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(
                f"A generator takes a model's folder, an .onnx file in one, or {hub.PREFIX}owner/"
                f"repo, and not a {type(model).__name__}. Save the model beside its tokenizer."
            )
        self.name, self._repo = os.fspath(model), ""
        self.doubt = ""
        """What to add on saying that a file is missing."""
        if self.name.startswith(hub.PREFIX):
            self._repo, inside = hub.split(self.name)
            path = Path(inside)
            is_file = path.suffix.lower() == ".onnx"
        elif os.path.exists(self.name):
            path = Path(os.path.abspath(self.name))
            is_file = not path.is_dir()
        else:
            raise ModelError(f"There is no folder or file {self.name!r}. Check the path.")
        self._home = path.parent if is_file else path
        self._model = path if is_file else None

    def _fetched(self, path: Path) -> Path | None:
        if not self._repo:
            return path if os.path.isfile(path) else None
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return hub.fetch(f"{self._repo}/{path.as_posix()}")[0]
        except ModelError as error:
            if isinstance(error.__cause__, LocalEntryNotFoundError):
                self.doubt = " in the local cache, and the hub did not answer"
            if isinstance(error.__cause__, EntryNotFoundError):
                return None
            raise

    def text(self, name: str) -> str | None:
        """A file from beside the model, or from above a folder that is called onnx."""
        homes = [self._home, *[self._home.parent] * (self._home.name == "onnx")]
        path = next(filter(None, (self._fetched(home / name) for home in homes)), None)
        try:
            return path.read_text(encoding="utf-8") if path else None
        except (OSError, ValueError) as error:
            raise self.damaged(name, error) from None

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is none."""
        try:
            found = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, error) from None
        if not isinstance(found, dict):
            raise self.damaged(name, "it holds no JSON object")
        return found

    def damaged(self, name: str, why: object) -> ModelError:
        return ModelError(f"Cannot read {name} of {self.name!r} ({why}). Export or get it again.")

    @cached_property
    def _configs(self) -> list[dict[str, Any]]:
        """Of two that name one setting, the earlier counts."""
        genai, generation, model = (
            self.settings(f"{kind}config.json") for kind in ("genai_", "generation_", "")
        )
        inner = _section(genai, "model")
        return [
            inner,
            _section(inner, "decoder"),
            generation,
            model,
            _section(model, "text_config"),
        ]

    def _setting(self, *keys: str) -> Any:
        given = (config.get(key) for config in self._configs for key in keys)
        return next((setting for setting in given if setting is not None), None)

    @property
    def context(self) -> int | None:
        """The most positions that the model takes, if the folder says."""
        length = self._setting(*_CONTEXT_KEYS)
        return length if isinstance(length, int) and length > 0 else None

    def token_ids(self, kind: str) -> list[int]:
        """Those that start a text ("bos") or end it ("eos")."""
        ids = self._setting(f"{kind}_token_id")
        return [n for n in (ids if isinstance(ids, list) else [ids]) if isinstance(n, int)]

    def _model_file(self) -> Path:
        named = self._setting("filename")
        plain = isinstance(named, str) and Path(named).name == named
        for name in (*[named] * plain, "model.onnx", "onnx/model.onnx"):
            if self._fetched(self._home / name):
                return self._home / name
        found = [] if self._repo else files_in(self._home, ".onnx")
        if len(found) != 1:
            held = ", ".join(repr(file.name) for file in found)
            problem = f"holds {held}" if held else f"has no model.onnx{self.doubt}"
            raise ModelError(f"{self.name!r} {problem}. Name the decoder's .onnx file.")
        return found[0]

    def graph(self) -> Graph:
        """The model, with caches that keep every position also where attention has a window."""
        path = self._model or self._model_file()
        if self._repo:
            stored = files.read(*hub.fetch(f"{self._repo}/{path.as_posix()}"))
        else:
            stored = files.read(path)
        for node in stored.model.graph.node:
            for attribute in node.attribute if node.op_type == "GroupQueryAttention" else ():
                if attribute.name == "sliding_window_cache":
                    attribute.i = 0
        return reader.read_model(stored)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := config.get(key), dict) else {}
