"""The ops of `ai.onnx.ml` on strings and maps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.formats.converters.importer import ML
from fusewright.formats.onnx.numpy_forms import Lone, implements
from fusewright.ir.op import Array

_SPELLED_KEYS = 1024

_LABEL_KINDS: dict[str, tuple[type, Any]] = {
    "string": (object, "_Unused"),
    "int64": (np.int64, -1),
    "float": (np.float32, -0.0),
}
"""For each word in LabelEncoder's attribute names, its dtype and the result for an unknown key."""


def _label_key(key: Hashable) -> Hashable:
    """Any NaN finds any other."""
    return None if key != key else key


def _labels(attrs: dict[str, Any], side: str) -> Array:
    if attrs.get(f"{side}_tensor") is not None:
        return np.asarray(attrs[f"{side}_tensor"])
    for kind, (dtype, _) in _LABEL_KINDS.items():
        if attrs.get(f"{side}_{kind}s") is not None:
            return np.array(attrs[f"{side}_{kind}s"], dtype)
    raise ValueError(f"it has no {side}")


def _default(attrs: dict[str, Any], kind: str) -> Any:
    given = (attrs.get("default_tensor"), attrs.get(f"default_{kind}"), _LABEL_KINDS[kind][1])
    return np.asarray(next(each for each in given if each is not None)).item()


@implements("LabelEncoder", ML)
def _label_encoder(x: Array, *, node: Lone, **attrs: Any) -> Array:
    if (classes := attrs.get("classes_strings")) is None:
        keys, values = _labels(attrs, "keys"), _labels(attrs, "values")
    else:
        names, numbers = np.array(classes, object), np.arange(len(classes), dtype=np.int64)
        keys, values = (numbers, names) if x.dtype.kind == "i" else (names, numbers)
    kind = {"f": "float", "i": "int64"}.get(values.dtype.kind, "string")
    pairs = list(zip(map(_label_key, keys.tolist()), values.tolist(), strict=True))
    # Of keys that repeat, ONNX Runtime takes the first, but in version 1 the last.
    table, default = dict(reversed(pairs) if classes is None else pairs), _default(attrs, kind)
    if node.version < 4:
        table.pop(None, None)  # ONNX Runtime finds a NaN key only from version 4 on.
    found = [table.get(_label_key(key), default) for key in x.ravel().tolist()]
    return np.array(found, object if kind == "string" else values.dtype).reshape(x.shape)


@implements("CategoryMapper", ML)
def _category_mapper(x: Array, **attrs: Any) -> Array:
    kinds = ("int64", "string") if x.dtype.kind == "i" else ("string", "int64")
    table = dict(zip(*(attrs[f"cats_{kind}s"] for kind in kinds), strict=True))
    default = _default(attrs, kinds[1])
    found = [table.get(key, default) for key in x.ravel().tolist()]
    return np.array(found, _LABEL_KINDS[kinds[1]][0]).reshape(x.shape)


@implements("OneHotEncoder", ML)
def _one_hot(
    x: Array, *, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Array:
    """Floats are cut to integers first."""
    names = cats_strings or cats_int64s
    places = {name: place for place, name in enumerate(names)}
    keys = (x if cats_strings else x.astype(np.int64)).ravel().tolist()
    found = np.array([places.get(key, -1) for key in keys], np.int64)
    if not zeros and (found < 0).any():
        raise ValueError(f"{keys[found.argmin()]!r} is not among its categories")
    return np.asarray(found.reshape(*x.shape, 1) == np.arange(len(names)), np.float32)


@functools.cache
def _dict_maker(count: int) -> Callable[..., list[dict[Any, float]]]:
    """A function of `count` columns and as many keys. A dict display is faster than `dict(zip())`.

    The generated source holds only numbered variables.
    """
    if count > _SPELLED_KEYS:
        return lambda columns, *keys: [dict(zip(keys, row)) for row in zip(*columns)]  # noqa: B905
    keys, values = (", ".join(f"{letter}{i}" for i in range(count)) for letter in "kv")
    entries = ", ".join(f"k{i}: v{i}" for i in range(count))
    maker: Callable[..., list[dict[Any, float]]] = eval(
        f"lambda columns, {keys}: [{{{entries}}} for {values}, in zip(*columns)]"
    )
    return maker


@implements("ZipMap", ML)
def _zip_map(
    x: Array, *, classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()
) -> list[dict[Any, float]]:
    names: Sequence[Any] = classlabels_strings or classlabels_int64s
    order = sorted(range(len(names)), key=names.__getitem__)
    if x.ndim not in (1, 2) or x.shape[-1] != len(names):
        raise ValueError(f"its input must have rows of {len(names)} scores")
    return _dict_maker(len(names))(np.atleast_2d(x).T[order].tolist(), *sorted(names))


@implements("DictVectorizer", ML)
def _dict_vectorizer(
    x: Mapping[Any, Any],
    *,
    string_vocabulary: Sequence[str] = (),
    int64_vocabulary: Sequence[int] = (),
) -> Array:
    strings = any(isinstance(value, str) for value in x.values())
    row = [x.get(name, "" if strings else 0) for name in string_vocabulary or int64_vocabulary]
    return np.array([row], object if strings else None)


@implements("CastMap", ML)
def _cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    """The values in the order of their keys or, in the sparse form, at those positions."""
    kind = cast_to.removeprefix("TO_").lower()
    if map_form == "SPARSE" and min(x, default=0) < 0:
        raise ValueError("a key is negative")

    def cast(value: Any) -> Any:
        if kind == "string":
            return value if isinstance(value, str) else f"{np.float32(value):f}"
        return (
            float(value)
            if kind == "float"
            else int(value if isinstance(value, str) and "." not in value else float(value))
        )

    keys = range(max_map) if map_form == "SPARSE" else sorted(x)
    missing = "0.f" if kind == "string" else 0
    return np.array(
        [[cast(x[key]) if key in x else missing for key in keys]], _LABEL_KINDS[kind][0]
    )
