"""The Hugging Face hub: its addresses, and the cache in which huggingface_hub keeps its files."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from fusewright.errors import InputError, ModelError, UnsupportedError

PREFIX = "hf://"

_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")


def fetch(address: str) -> tuple[Path, Callable[[PurePosixPath], Path]]:
    """The downloaded file, and a function that downloads another from beside it."""
    advice = f"Write {PREFIX}owner/repo/file.onnx or {PREFIX}owner/repo@revision/file.onnx."
    if not (place := _place(address)) or not place[3]:
        raise InputError(f"{address!r} names no file of a repository. {advice}")
    kind, repo, revision, name = place
    from huggingface_hub import hf_hub_download

    def download(file: PurePosixPath) -> Path:
        try:
            return Path(hf_hub_download(repo, str(file), repo_type=kind, revision=revision))
        except Exception as error:  # The client's errors share no narrower base.
            reason = next(iter(str(error).strip().splitlines()), "")
            raise ModelError(
                f"Cannot download {str(file)!r} from the Hugging Face repository {repo!r} "
                f"({type(error).__name__}: {reason}). Check the name and the connection; a "
                "private or gated repository needs `hf auth login`."
            ) from error

    first = PurePosixPath(name)
    return download(first), lambda location: download(first.parent / location)


def split(address: str) -> tuple[str, str]:
    """The address of the repository at its revision, and the path in it, which may be empty."""
    if not (place := _place(address.rstrip("/"))):
        raise InputError(f"{address!r} names no model. Write {PREFIX}owner/repo.")
    kind, repo, revision, name = place
    return f"{PREFIX}{kind}s/{repo}@{quote(revision, safe='')}", name


def _place(address: str) -> tuple[str, str, str, str] | None:
    try:
        import huggingface_hub
    except ImportError as error:
        raise UnsupportedError(
            f"Reading {address!r} needs `pip install huggingface_hub`."
        ) from error
    try:
        kind, repo, *_ = place = _parsed(huggingface_hub, address)
    except (ValueError, NotImplementedError):
        return None
    return place if repo.count("/") == 1 and kind != "bucket" else None


def _parsed(library: Any, address: str) -> tuple[str, str, str, str]:
    """The repository's kind and name, the revision and the file. This needs no connection."""
    if hasattr(library, "parse_hf_uri"):
        uri = library.parse_hf_uri(address)
        return uri.type, uri.id, uri.revision or "main", uri.path_in_repo
    # Earlier releases parse in their file system, which would ask the hub and knows no "models/".
    parser = library.HfFileSystem(skip_instance_cache=True)
    parser._repo_and_revision_exist = lambda *_: (True, None)
    path = parser.resolve_path(address.removeprefix(PREFIX).removeprefix("models/"))
    return path.repo_type, path.repo_id, path.revision, path.path_in_repo


def share_a_cache(folder: Path, file: Path) -> bool:
    """Whether `folder` lies in a snapshot of a cache, and `file` among the blobs of that cache.

    A snapshot links to its repository's blobs, and those may link on to a store for all of them.
    Both paths are resolved. A cache may be any folder, so its other contents do not count.
    """
    for snapshots in folder.parents:
        cache = snapshots.parent.parent
        is_cached = snapshots.name == "snapshots" and _REPOSITORY.fullmatch(snapshots.parent.name)
        if is_cached and file.is_relative_to(cache):
            match file.relative_to(cache).parts:
                case ("blobs", _, _):
                    return True
                case (repository, "blobs", _) if _REPOSITORY.fullmatch(repository):
                    return True
    return False
