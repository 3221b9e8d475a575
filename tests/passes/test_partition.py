"""Clusters are free of cycles and as large as can be, and a cut changes no result."""

import graphlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusewright as fw
from fusewright.extend import Builder, Context
from fusewright.ir.rebuild import rebuild
from fusewright.passes.partition import clusters, partition_pass
from tests.formats.models import parse


def cut(graph, refused, min_size=0, context=None):
    def refusals(graph):
        return {node: "refused" for node in graph.nodes if node.op.name in refused}

    return partition_pass("test", refusals, min_size).run(graph, context or Context())


def run(graph, **inputs):
    return [y.tolist() for y in fw.compile(graph, backend="reference").run(inputs).values()]


@st.composite
def tangles(draw):
    b = Builder()
    values = [b.input("x", np.int64, ["n"])]
    for _ in range(draw(st.integers(1, 14))):
        operands = (draw(st.sampled_from(values[-5:])) for _ in range(2))
        values.append(b.op(draw(st.sampled_from(["Add", "Add", "Sub"])), *operands))
    read = {value for node in b.nodes for value in node.inputs}
    return b.finish([value for value in values if value not in read])


def is_acyclic(graph, groups):
    name = {node: group[0] for group in groups for node in group}
    order = graphlib.TopologicalSorter()
    for node in graph.nodes:
        sources = {name.get(v.node, v.node) for v in node.inputs} - {name.get(node, node)}
        order.add(name.get(node, node), *sources)
    try:
        order.prepare()
    except graphlib.CycleError:
        return False
    return True


@given(tangles())
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
def test_no_two_neighbouring_clusters_could_be_one(graph):
    found = clusters(graph, lambda node: node.op.name == "Add")
    assert sum(map(len, found)) == graph.op_types().count("Add")
    assert is_acyclic(graph, found)
    for a, b in itertools.permutations(found, 2):
        if any(value.node in a for node in b for value in node.inputs):
            assert not is_acyclic(graph, [a + b, *(c for c in found if c not in (a, b))])
    assert run(cut(graph, {"Sub"}), x=[1, 5]) == run(graph, x=[1, 5])


@pytest.mark.parametrize(
    ("min_size", "ops"),
    [(1, ["engine", "Erf", "engine"]), (2, ["Neg", "Abs", "Erf", "engine"]), (3, None)],
)
def test_the_least_size_is_a_strict_bound(min_size, ops):
    b, context = Builder(), Context()
    graph = b.finish(b.Exp(b.Sin(b.Cos(b.Erf(b.Abs(b.Neg(b.input("x", np.float32, [2]))))))))
    result = cut(graph, {"Erf"}, min_size, context)
    assert result.op_types() == (ops or graph.op_types())
    assert len(context.declined) == sum(op != "engine" for op in result.op_types())


DATA_DEPENDENT = """g (float[n] x, int64[1] k) => (float[?] y, float[?] z) {
    r = Relu(x)   i = NonZero(r)   flat = Constant<value_ints = [-1]>()   j = Reshape(i, flat)
    picked = Gather(x, j)   e = Exp(picked)   y = Concat<axis = 0>(e, picked)
    zero = Constant<value_ints = [0]>()   part = Slice(y, zero, k)   z = Neg(part) }"""


@pytest.mark.parametrize("refused", sorted(set(fw.load(parse(DATA_DEPENDENT)).op_types())))
def test_sizes_that_depend_on_data_cross_any_cut(refused):
    graph = fw.load(parse(DATA_DEPENDENT))
    result = cut(graph, {refused})
    assert set(result.op_types()) == {"engine", refused}
    for again in (result, rebuild(result), fw.compile(result).graph):
        got, expected = (run(g, x=[1.0, -2, 0.5], k=[-1]) for g in (again, graph))
        np.testing.assert_allclose(np.hstack(got), np.hstack(expected), rtol=1e-6)
