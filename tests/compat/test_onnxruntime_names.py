"""Each public name of ONNX Runtime is there or raises a clear error, as the docs say."""

import ast
import dataclasses
import inspect
import re
import textwrap
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import fusewright.compat.onnxruntime as ort
from fusewright.compat.onnxruntime.io_binding_helper import TypeHelper
from tests.compat.test_onnxruntime import BYTES, FEED

real = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
PAGE = (Path(__file__).parents[2] / "docs" / "migrating-onnxruntime.md").read_text("utf-8")


def listed(name, heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return any(fnmatchcase(name, pattern) for pattern in re.findall(r"`([\w*]+)`", section))


def objects(module):
    session = module.InferenceSession(BYTES)
    return [
        module,
        session,
        session.io_binding(),
        session.get_inputs()[0],
        session.get_modelmeta(),
        module.SessionOptions(),
        module.RunOptions(),
        module.OrtValue.ortvalue_from_numpy(FEED["x"]),
        module.OrtDevice.make("cpu", 0),
        module.ExecutionMode.ORT_PARALLEL,
        module.ExecutionOrder.DEFAULT,
        module.GraphOptimizationLevel.ORT_ENABLE_ALL,
    ]


@pytest.fixture(scope="module")
def members():
    """Our object, a name, and what that is in the real one."""
    return [
        (ours, name, getattr(theirs, name))
        for ours, theirs in zip(objects(ort), objects(real), strict=True)
        for name in dir(theirs)
        if not name.startswith("_") and not inspect.ismodule(getattr(theirs, name))
    ]


def test_what_is_missing_says_so_and_is_listed(members):
    assert len(members) > 150
    for ours, name, _ in members:
        if hasattr(ours, name):
            assert not re.search(rf"\|.*`{name}`", PAGE.partition("## What is not there")[2]), name
            continue
        assert listed(name, "What is not there"), name
        with pytest.raises(ort.NotImplemented, match=rf"\.{name} is not in Fusewright"):
            getattr(ours, name)


def test_what_is_there_is_of_the_same_kind_and_takes_the_same_keywords(members):
    # The first takes a type that is not there. The second was released as `array`.
    exempt = {"ortvalue_from_shape_and_type": {"memory_info"}, "update_inplace": {"data"}}
    for ours, name, theirs in members:
        if not hasattr(ours, name):
            continue
        member = getattr(ours, name)
        assert callable(member) == callable(theirs), name
        if inspect.isfunction(getattr(theirs, "__func__", theirs)):
            taken = inspect.signature(member).parameters.values()
            wanted = inspect.signature(theirs).parameters.values()
            keywords = {p.name for p in wanted if p.kind == p.POSITIONAL_OR_KEYWORD}
            takes_any = any(p.kind == p.VAR_KEYWORD for p in taken)
            assert takes_any or keywords - exempt.get(name, set()) <= {p.name for p in taken}, name


def test_what_does_nothing_is_listed(members):
    def is_empty(function):
        body = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].body
        return len(body) == 1 and bool(function.__doc__)

    functions = {name: getattr(ours, name, None) for ours, name, _ in members}
    idle = [name for name, f in functions.items() if inspect.isroutine(f) and is_empty(f)]
    source = inspect.getsource(inspect.getmodule(ort.InferenceSession))
    fields = dataclasses.fields(ort.SessionOptions) + dataclasses.fields(ort.RunOptions)
    idle += [f.name for f in fields if f.name[0] != "_" and f"options.{f.name}" not in source]
    assert {"preload_dlls", "logid"} <= set(idle)
    assert [name for name in idle if not listed(name, "What has no effect")] == []


def test_the_type_helper_agrees():
    pytest.importorskip("torch", reason="torch is not installed")
    from onnxruntime.transformers.io_binding_helper import TypeHelper as Real

    def answers(helper, session):
        found = [helper.get_input_type(session, "k"), helper.get_output_type(session, "y")]
        for library in ("onnx", "numpy", "torch"):
            found.append(getattr(helper, f"get_io_{library}_type_map")(session))
            convert = getattr(helper, f"ort_type_to_{library}_type")
            found += [convert(f"tensor({name})") for name in ("bool", "double", "float16", "uint8")]
        for kind in found[7].values():
            found.append(helper.torch_type_to_numpy_type(helper.numpy_type_to_torch_type(kind)))
        return [*found, helper.ort_type_to_torch_type("tensor(bfloat16)")]

    assert {name for name in dir(Real) if name[0] != "_"} <= set(dir(TypeHelper))
    ours, theirs = ort.InferenceSession(BYTES), real.InferenceSession(BYTES)
    assert answers(TypeHelper, ours) == answers(Real, theirs)
