"""ONNX's own node tests."""

import functools
import pickle
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from fusewright.runtime.cache import Cache, content_key
from tests.conftest import THOROUGH

STORE = Path(__file__).parents[2] / ".pytest_cache" / "node_cases"
RANDOM = "test_bernoulli*"
"""They compare with one particular draw."""
UNFAIR = [
    "test_attention_4d_causal_fp16*",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_logsoftmax_small_log_probability_float[36][24]_*_expanded",
    "test_logsoftmax_small_log_probability_float[36][24]_*_expanded_ver18",
]
"""They expect what their own graphs do not give. docs/operators.md says why."""
LISTED_FOR = "1.24"
"""The release of onnx whose ops and node tests the docs and the known failures describe."""


def allow_for_another_onnx(differences):
    """Another release has other ops and cases. CI pins the listed one, and allows for nothing."""
    if differences and not THOROUGH and not onnx.__version__.startswith(f"{LISTED_FOR}."):
        pytest.xfail(f"onnx {onnx.__version__} differs from {LISTED_FOR}: {differences}")


@functools.cache
def all_cases():
    """ONNX works out their results in plain Python, which is slow, so processes share them."""
    cache, key = Cache(STORE), content_key(onnx.__version__, np.__version__)
    if (stored := cache.read(key)) is not None:
        return pickle.loads(stored)
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    cache.write(key, pickle.dumps(cases))
    return cases


def fair_cases():
    others = [RANDOM, *UNFAIR]
    return [case for case in all_cases() if not any(fnmatchcase(case.name, p) for p in others)]


def arrays(items):
    def plain(x):
        if isinstance(x, onnx.TensorProto):
            return onnx.numpy_helper.to_array(x)
        if isinstance(x, list) or x is None:
            return x and arrays(x)
        return np.asarray(x, object if np.asarray(x).dtype.kind == "U" else None)

    return list(map(plain, items))
