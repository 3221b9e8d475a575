"""Each argument that Paddle defines is honoured, has no bearing on the results, or is refused."""

import ast
import inspect
import json

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import UnsupportedError
from fusewright.formats.paddle import attributes, legacy
from fusewright.formats.paddle.converters.registry import CONVERTERS
from fusewright.formats.paddle.legacy_names import translate
from fusewright.formats.paddle.messages import message
from fusewright.formats.paddle.program import SYNONYMS
from tests.formats.paddle.handmade import program
from tests.formats.paddle.oracle import assert_same, normal

M = {"m": normal(2, 6) * 5}
OUR_NAMES = {
    "x": "arr ids in input inputs potentials",
    "addend": "input",
    "array": "input",
    "index": "indices",
    "num": "number",
    "value": "values",
    "weight": "w",
}
"""What Paddle calls an operand, where a converter calls it something else."""


def legacy_arguments(oracle):
    for op_type, (slots, names) in oracle.call("legacy_ops").items():
        stored = {name: "1" for name in names if name.encode() not in legacy._NOTES}
        op = translate(op_type, dict.fromkeys(slots, ("v",)), stored, {})
        yield from ((op.kind, name) for name in op.keywords)


def pir_arguments(oracle):
    for spelled, (operands, names) in oracle.call("pir_ops").items():
        if converter := CONVERTERS.get(kind := spelled.removesuffix("_")):
            for ours, theirs in zip(converter.operands, operands, strict=False):
                if ours not in (theirs, theirs.removesuffix("_tensor")):
                    yield kind, ours if theirs in OUR_NAMES.get(ours, "").split() else f"<{theirs}>"
            yield from ((kind, name) for name in operands[len(converter.operands) :])
            yield from ((kind, SYNONYMS.get(name, name)) for name in names)


def test_every_argument_that_paddle_defines_is_accounted_for(oracle):
    defined = (pir_arguments if oracle.suffix == ".json" else legacy_arguments)(oracle)
    converted = {(kind, name) for kind, name in defined if kind in CONVERTERS}
    assert len(converted) > 500
    assert sorted(pair for pair in converted if not attributes.is_known(*pair)) == []


def test_a_converter_reads_each_argument_that_it_takes():
    for function in {converter.function for converter in CONVERTERS.values()}:
        tree = ast.parse(inspect.getsource(function))
        read = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load}
        assert set(inspect.signature(function).parameters) - {"b"} <= read, function.__name__


def with_attributes(path, kind, **added):
    """Give an exported op attributes that only older or later exporters and optimizers write."""
    if path.suffix == ".json":
        document = json.loads(path.read_text())
        for op in document["program"]["regions"][0]["blocks"][0]["ops"]:
            if op["#"] == f"1.{kind}":
                op["A"] += [{"N": k, "AT": {"#": "0.a_f32", "D": v}} for k, v in added.items()]
        path.write_text(json.dumps(document))
        return
    stored = message("Program").FromString(path.read_bytes())
    for op in stored.blocks[0].ops:
        for name, value in added.items() if op.type == kind.encode() else ():
            op.attributes.add(name=name.encode(), type=1, float=value)
    path.write_bytes(stored.SerializeToString())


def test_attributes_that_paddle_passes_over_are_accepted(oracle, tmp_path):
    path, _ = oracle.export("write_program", tmp_path, ["F.relu6(m), F.swish(m)"], [M])
    with_attributes(path, "relu6", threshold=1.0, scale_in=2.0, unheard_of=0.0)
    with_attributes(path, "swish", beta=2.0)
    if oracle.suffix == ".pdmodel":
        with_attributes(path, "swish", out_threshold=2.5, Out0_threshold=2.5)
    (expected,) = oracle.call("run", str(path), [M])
    assert_same(fw.compile(path, backend="reference").run(M), expected)


def test_one_error_lists_the_refused_attributes(oracle, tmp_path):
    path, _ = oracle.export("write_program", tmp_path, ["F.relu6(m), F.swish(m)"], [M])
    with_attributes(path, "relu6", fuse_relu=1.0, fused_output_scale=1.0)
    with_attributes(path, "swish", fused_output_scale=2.0, unheard_of=1.0)
    later = ", unheard_of of swish" if oracle.suffix == ".json" else ""
    listed = f": fuse_relu of relu6, fused_output_scale of swish{later}\\."
    with pytest.raises(UnsupportedError, match=listed):
        fw.load(path)


def test_paddle_2_ends_an_open_backward_slice_at_minus_one():
    limits = {"axes": [1], "starts": [4], "ends": [-1], "strides": [-1]}
    ops = [("strided_slice", {"Input": "m"}, {"Out": "y"}, limits)]
    stored = message("Program").FromString(program({"m": (2, 6)}, {}, ops, ["y"]))
    for number, expected in (2_006_002, M["m"][:, 4::-1]), (3_000_000, M["m"][:, :0]):
        stored.version.number = number
        graph = fw.load(stored.SerializeToString(), b"")
        np.testing.assert_array_equal(fw.compile(graph, backend="reference").run(M)["y"], expected)
