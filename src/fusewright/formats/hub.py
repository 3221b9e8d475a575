"""The Hugging Face hub: its addresses, and the cache in which huggingface_hub keeps its files."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from fusewright.errors import InputError, ModelError, UnsupportedError

PREFIX = "hf://"

_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")


def fetch(address: str) -> tuple[Path, Callable[[PurePosixPath], Path]]:
    """The downloaded file, and a function that downloads another from beside it."""
    try:
        import huggingface_hub
    except ImportError as error:
        raise UnsupportedError(
            f"Reading {address!r} needs `pip install huggingface_hub`."
        ) from error
    advice = f"Write {PREFIX}owner/repo/file.onnx or {PREFIX}owner/repo@revision/file.onnx."
    try:
        kind, repo, revision, name = _parsed(huggingface_hub, address)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{address!r} names no file ({error}). {advice}") from None
    if not name or repo.count("/") != 1 or kind == "bucket":
        raise InputError(f"{address!r} names no file of a repository. {advice}")

    def download(file: PurePosixPath) -> Path:
        try:
            return Path(
                huggingface_hub.hf_hub_download(repo, str(file), repo_type=kind, revision=revision)
            )
        except Exception as error:  # The client's errors share no narrower base.
            reason = next(iter(str(error).strip().splitlines()), "")
            raise ModelError(
                f"Cannot download {str(file)!r} from the Hugging Face repository {repo!r} "
                f"({type(error).__name__}: {reason}). Check the name and the connection; a "
                "private or gated repository needs `hf auth login`."
            ) from error

    first = PurePosixPath(name)
    return download(first), lambda location: download(first.parent / location)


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
