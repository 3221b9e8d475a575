"""The table in docs/operators.md. `python -m tests.formats.test_operator_table` rewrites it.

It is made from the models that other tests run and compare, and from how each is read.
"""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

import fusewright as fw
from fusewright.backends.cpu.support import is_native
from fusewright.formats.converters.importer import CONVERTERS
from fusewright.formats.onnx.numpy_forms import DOMAINS
from fusewright.formats.onnx.support import Route, route
from fusewright.ir.rebuild import inline
from tests.compat.node_cases import allow_for_another_onnx, arrays, fair_cases
from tests.compat.test_onnx_backend import sampled
from tests.formats import (
    contrib_nodes,
    test_converters,
    test_machine_learning,
    test_microsoft,
    test_operator_form,
    test_random,
    whole_nodes,
)

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
TABLE = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)
KERNELS, NUMPY, REFERENCE = ROWS = ("Generated kernels", "Our NumPy code", "`onnx.reference`")


def slowest_row(graph):
    rows = [KERNELS]
    for node in inline(graph, lambda node: not is_native(node)).nodes:
        if node.bodies and node.op.name in ("If", "Loop", "Scan"):
            rows += map(slowest_row, node.bodies)
        elif node.op.name == "onnx_reference":
            rows.append(REFERENCE)
        elif not is_native(node) and node.op.name not in ("Bind", "random_key"):
            rows.append(NUMPY)
    return max(rows, key=ROWS.index)


def graph_of(model, feed):
    """With axes and the like made constant where they arrive as data."""
    model = onnx.load_from_string(model.SerializeToString())
    given = [(name, x) for name, x in feed.items() if isinstance(x, np.ndarray)]
    while "onnx_deferred" in (graph := fw.load(model)).op_types() and given:
        name, array = given.pop()
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return graph


def models_that_tests_run():
    for case in sampled(fair_cases()):
        names = [info.name for info in case.model.graph.input]
        yield case.model, dict(zip(names, arrays(case.data_sets[0][0]), strict=True))
    yield from (use[:2] for use in whole_nodes.USES + contrib_nodes.USES + contrib_nodes.STAND_INS)
    for module in (test_converters, test_machine_learning, test_microsoft, test_operator_form):
        yield from module.models()
    yield from test_random.models()


def table():
    found = defaultdict(set)
    for model, feed in models_that_tests_run():
        node, *others = model.graph.node
        if not others and KERNELS not in found[node.domain, node.op_type]:
            row = slowest_row(graph := graph_of(model, feed))
            row = slowest_row(fw.compile(graph).graph) if row == NUMPY else row
            found[node.domain, node.op_type].add(row)
    rows = {row: defaultdict(list) for row in (*ROWS, "Unsupported")}
    for (domain, name), seen in sorted(found.items()):
        rows[min(seen, key=ROWS.index)][domain].append(name)
    read = {*CONVERTERS, *((domain, name) for name, domain in DOMAINS.items())}
    for schema in onnx.defs.get_all_schemas():
        if route(schema.domain, schema.name, schema.since_version) is Route.UNSUPPORTED:
            rows["Unsupported"][schema.domain].append(schema.name)
        else:
            read.add((schema.domain, schema.name))
    lines = [
        f"| {row} | {f'`{domain}`' if domain else 'ONNX'} | {', '.join(names)} |\n"
        for row, domains in rows.items()
        for domain, names in domains.items()
    ]
    untested = read - set(found) - {("", "SequenceExtend")}
    return "| Runs on | Domain | Ops |\n| --- | --- | --- |\n" + "".join(lines), untested


def test_the_table_is_current_and_has_each_op_that_is_read():
    written, (current, untested) = TABLE.search(PAGE.read_text())[0], table()
    allow_for_another_onnx(set(written.split()) ^ set(current.split()) or untested)
    assert not untested
    assert written == current, __doc__


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table()[0], PAGE.read_text()))
