"""The arguments and options that commands share, and what their text means."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fusewright.atomic import require_writable
from fusewright.backends import BACKENDS, find_backend
from fusewright.backends.peers.delegate import Delegate
from fusewright.backends.protocol import Backend
from fusewright.engine.shapes import Range, parse_shape
from fusewright.errors import InputError
from fusewright.ir.graph import Graph

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A model's file or folder, or hf://owner/repo/file.",
        show_default=False,
    ),
]
Shape = Annotated[
    list[str] | None,
    Option(
        "--shape",
        "-s",
        metavar="[NAME=]SHAPE",
        help="An input's shape, like x=1x3x224x224, or a range MIN:MAX or MIN:OPT:MAX. "
        "Without a name it is for every input of that rank. May be repeated.",
    ),
]
Input = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="Data from a .npy, .npz, .json or .pb file or an image, or written out like "
        "x=[[1,2]]. May be repeated. Inputs that are left out get random data.",
    ),
]
Seed = Annotated[int, Option("--seed", min=0, metavar="N", help="The seed of random data.")]
Threads = Annotated[
    int | None,
    Option("--threads", "-t", metavar="N", help="By default, all that this process may use."),
]
BackendName = Annotated[
    str, Option("--backend", "-b", metavar="NAME", help=f"One of {', '.join(BACKENDS)}.")
]
Precision = Annotated[
    str,
    Option(
        "--precision",
        metavar="NAME",
        help="fp32, or bf16 or fp16 to allow 16-bit floats.",
    ),
]
Device = Annotated[
    str | None,
    Option("--device", metavar="N", help="For the gpu back end: which GPU, or emulated."),
]
Arch = Annotated[
    str | None,
    Option("--arch", metavar="sm_NN", help="For the gpu back end: compile for this GPU."),
]
KeepOut = Annotated[
    list[str] | None,
    Option("--keep-out", metavar="OP,OP", help="Ops that another engine is not to be given."),
]
MinSubgraphSize = Annotated[
    int | None,
    Option(
        "--min-subgraph-size",
        metavar="N",
        help="Give another engine only clusters of more than this many nodes.",
    ),
]
Passes = Annotated[
    list[str] | None,
    Option("--passes", metavar="A,B", help="Run these passes in place of the usual ones."),
]
Skip = Annotated[list[str] | None, Option("--skip", metavar="A,B", help="Leave these passes out.")]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
OnnxFile = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write the result as standard ONNX.")
]
HtmlFile = Annotated[
    Path | None,
    Option("--html", metavar="FILE", help="Also write a report, as one self-contained page."),
]


def with_lists_joined(words: Iterable[str]) -> list[str]:
    """Rejoin the words that a shell makes of an unquoted [1, 3, 224, 224]."""
    joined: list[str] = []
    for word in words:
        if (
            joined
            and joined[-1].endswith(",")
            and re.fullmatch(r"[][\d.,:e-]*\d[][\d.,:e-]*", word)
        ):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def names(texts: Iterable[str] | None) -> list[str]:
    """The words of an option that may be repeated or hold commas."""
    return [word for text in texts or () for word in re.split(r"[,\s]+", text) if word]


def parse_passes(passes: Iterable[str] | None, skip: Iterable[str] | None) -> dict[str, Any]:
    """What `--passes` and `--skip` mean for `passes=` and `skip=`."""
    return {"passes": None if passes is None else names(passes), "skip": names(skip)}


def parse_device(name: str, device: str | None, arch: str | None) -> str | Backend:
    """What `--backend`, `--device` and `--arch` mean for `backend=`."""
    if device is None and arch is None:
        return name
    if name != "gpu":
        raise InputError("--device and --arch are for our own GPU kernels. Add --backend gpu.")
    chosen = 0 if device is None else int(device) if device.isdecimal() else device
    return find_backend(name, device=chosen, arch=arch)


def parse_backend(
    name: str | Backend, keep_out: Iterable[str] | None, min_size: int | None
) -> Backend:
    """What `--backend`, `--keep-out` and `--min-subgraph-size` mean for `backend=`."""
    backend = find_backend(name)
    given = {"keep_out": names(keep_out) or None, "min_subgraph_size": min_size}
    settings = {key: setting for key, setting in given.items() if setting is not None}
    if settings and not isinstance(backend, Delegate):
        raise InputError(
            f"The back end {backend.name!r} hands nothing to another engine, so --keep-out and "
            "--min-subgraph-size mean nothing to it."
        )
    return find_backend(name, **settings) if settings else backend


def parse_shapes(graph: Graph, texts: Iterable[str] | None) -> dict[str, tuple[int, ...] | Range]:
    """What `--shape` means for `shapes=`."""
    named: dict[str, tuple[int, ...] | Range] = {}
    unnamed: dict[str, tuple[int, ...] | Range] = {}
    for text in texts or ():
        name, _, written = text.rpartition("=")
        low, *rest = (_parse_shape(part, text) for part in written.split(":"))
        if len(rest) > 2:
            raise InputError(f"--shape {text!r}: a range is MIN:MAX or MIN:OPT:MAX.")
        opt = rest[0] if len(rest) == 2 else None
        shape = Range(min=low, opt=opt, max=rest[-1]) if rest else low
        fitting = [v.name for v in graph.inputs if v.rank == len(low) or not v.ranked]
        if name:
            named[name] = shape
        elif fitting:
            unnamed |= dict.fromkeys(fitting, shape)
        else:
            raise InputError(f"--shape {text!r} fits no input. They are {list(graph.inputs)}.")
    return unnamed | named


def _parse_shape(written: str, option: str) -> tuple[int, ...]:
    try:
        return parse_shape(written)
    except ValueError:
        raise InputError(
            f"--shape {option!r}: write whole numbers, like x=1x3x224x224, or a range, like "
            "x=1x3x32x32:4x3x640x640."
        ) from None


def require_page_path(path: Path | None, *in_use: Path | str | None) -> None:
    """Refuse a path that cannot be written, or one that the command has another use for."""
    if path is None:
        return
    require_writable(path)
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {str(path)!r}: it is no regular file.")
    if any(other and os.path.realpath(other) == os.path.realpath(path) for other in in_use):
        raise InputError(f"--html would overwrite {str(path)!r}. Name a file like report.html.")
