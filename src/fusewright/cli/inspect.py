"""`fusewright inspect`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from fusewright.backends.native import NativeBackend
from fusewright.backends.peers.delegate import native_part
from fusewright.cli import options, terminal
from fusewright.cli.tables import show_counts, show_interface
from fusewright.engine.compiler import lower
from fusewright.engine.engine import TensorInfo, weight_bytes
from fusewright.engine.models import load
from fusewright.engine.options import Options
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.text import show_shape
from fusewright.measure.counts import all_nodes, bodies, op_counts
from fusewright.measure.units import counted, show_bytes
from fusewright.ops.delegated import ENGINE
from fusewright.ops.fused import is_group
from fusewright.passes import partition
from fusewright.passes.pipeline import Context, run_passes

ROWS_SHOWN = 8


def inspect(
    model: options.Model,
    shape: options.Shape = None,
    listing: Annotated[
        bool, Option("--graph", help="Also list the graph as it would be executed.")
    ] = False,
    backend: options.BackendName = "cpu",
    device: options.Device = None,
    arch: options.Arch = None,
    keep_out: options.KeepOut = None,
    min_subgraph_size: options.MinSubgraphSize = None,
    precision: options.Precision = "fp32",
    passes: options.Passes = None,
    skip: options.Skip = None,
    json: options.Json = False,
) -> None:
    """Show a model's interface, its fusions and its fallbacks.

    \b
    Examples:
      fusewright inspect model.onnx
      fusewright inspect model.onnx --backend openvino --keep-out Softmax
    """
    on_device = options.parse_device(backend, device, arch)
    runner = options.parse_backend(on_device, keep_out, min_subgraph_size)
    with terminal.progress(f"Loading {model}") as announce:
        loaded = load(model)
        announce("Running the passes")
        shapes = options.parse_shapes(loaded, shape)
        chosen = Options.of(
            shapes=shapes, backend=runner, precision=precision, **options.parse_passes(passes, skip)
        )
        lowered = lower(loaded, chosen)
        graph = _with_bodies_lowered(lowered.graph, context := lowered.context)
        native = native_part(runner)
        announce("Compiling")
        kernels = native.describe_kernels(lowered.graph, context) if native else []
    declined = [asdict(entry) for entry in context.declined]
    report: dict[str, Any] = {
        "model": model,
        "backend": runner.name,
        "inputs": _tensors({value.name: value for value in graph.inputs}),
        "outputs": _tensors(graph.outputs),
        "weight_bytes": weight_bytes(loaded),
        "ops_before": op_counts(loaded),
        "ops_after": op_counts(graph),
        "not_native": native and list(_not_native(graph, native)),
        "kernels": kernels,
        "declined": [entry for entry in declined if entry["rewrite"] != partition.NAME],
        "subgraphs": [_subgraph(node) for node in all_nodes(graph) if node.op is ENGINE],
        "not_delegated": [entry for entry in declined if entry["rewrite"] == partition.NAME],
    }
    if json:
        terminal.print_json(report | ({"graph": str(graph)} if listing else {}))
        return
    _show(report)
    if listing:
        terminal.heading("The graph as it is executed")
        terminal.say(str(graph))


def _with_bodies_lowered(graph: Graph, context: Context) -> Graph:
    """`graph` with the passes run on its If and Loop bodies too, as a back end would run them."""

    def lowered(node: Node, body: Graph) -> Graph:
        return _with_bodies_lowered(run_passes(body, context.passes, context), context)

    return graph.with_bodies(bodies, lowered)


def _tensors(values: Mapping[str, Value]) -> list[dict[str, Any]]:
    return [asdict(TensorInfo.of(name, value)) for name, value in values.items()]


def _not_native(graph: Graph, backend: NativeBackend, within: str = "") -> Iterator[dict[str, str]]:
    for node in graph.nodes:
        if node.op is not ENGINE and not backend.joins_region(node):
            name = node.names[0] if node.names else ""
            yield {"op": _op_name(node), "node": name, "within": within, "reason": _why(node)}
        for body in bodies(node):
            yield from _not_native(body, backend, node.label)


def _op_name(node: Node) -> str:
    if is_group(node):
        return "+".join(node.attrs["body"].op_types())
    return str(node.attrs.get("op_type", node.op.name))


def _why(node: Node) -> str:
    if node.op.name == "onnx_reference":
        return "no core form: runs in onnx.reference"
    if node.op.name == "onnx_numpy":
        return "no core form: runs in NumPy"
    if bodies(node):
        return "control flow: Python steps through it, and its bodies are compiled"
    if node.op.specialize:
        return "its axes or rank arrive as data: compiled when they are known"
    if node.defines:
        return "a size depends on data: runs in NumPy"
    dtypes = dict.fromkeys(str(value.dtype) for value in (*node.inputs, *node.outputs))
    return f"no kernel for it on {', '.join(dtypes)}: runs in NumPy"


def _subgraph(node: Node) -> dict[str, Any]:
    return {
        "backend": node.attrs["backend"],
        "nodes": node.names,
        "ops": op_counts(node.attrs["body"]),
        "inputs": [f"{value.dtype}{show_shape(value.shape)}" for value in node.inputs],
        "outputs": [f"{value.dtype}{show_shape(value.shape)}" for value in node.outputs],
    }


def _show(report: Mapping[str, Any]) -> None:
    terminal.say(report["model"], "bold")
    terminal.say(f"{show_bytes(report['weight_bytes'])} of weights.\n")
    show_interface(report)
    terminal.say()
    show_counts(report["ops_before"], report["ops_after"], "compiled")

    if report["subgraphs"] or report["not_delegated"]:
        terminal.heading(f"{counted(len(report['subgraphs']), 'subgraph')} on {report['backend']}")
        _listing(
            ["nodes", "starting at", "inputs", "outputs", "mostly"],
            [
                [
                    sum(part["ops"].values()),
                    "".join(part["nodes"][:1]),
                    len(part["inputs"]),
                    len(part["outputs"]),
                    ", ".join(list(part["ops"])[:4]),
                ]
                for part in report["subgraphs"]
            ],
        )
    if left := report["not_delegated"]:
        terminal.heading(f"{counted(len(left), 'node')} left to our kernels")
        _grouped("op", ((e["node"].split()[0], e["reason"], e["node"]) for e in left))
    if kernels := report["kernels"]:
        _show_kernels(kernels)
    if declined := report["declined"]:
        terminal.heading("Near matches that were declined")
        _grouped("rewrite", ((e["rewrite"], e["reason"], e["node"]) for e in declined))
    if slow := report["not_native"]:
        terminal.heading(f"{counted(len(slow), 'node')} would not run natively")
        places = (e["node"] + (e["within"] and f" in {e['within']}") for e in slow)
        _grouped("op", ((e["op"], e["reason"], at) for e, at in zip(slow, places, strict=True)))
    elif slow is not None and not report["subgraphs"]:
        terminal.say("\nEvery node runs on generated kernels.", "green")


def _show_kernels(kernels: list[dict[str, Any]]) -> None:
    """One row for the launches whose figures are the same."""
    shown = ("kernel", "instruction", "registers", "spilled_bytes", "shared_bytes")
    alike = Counter(tuple(kernel[name] for name in shown) for kernel in kernels)
    columns = ["count", "kernel", "instruction", "registers", "spilled B", "shared B"]
    terminal.heading(f"{len(kernels)} launches")
    rows = [(count, *figures) for figures, count in sorted(alike.items())]
    terminal.table(columns, rows, numeric=[columns[0], *columns[3:]])


def _grouped(subject: str, entries: Iterable[tuple[str, str, str]]) -> None:
    """One row for the (subject, reason, place) entries that differ in names only."""
    groups: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for what, reason, place in entries:
        groups.setdefault((what, re.sub("'.*'", "", reason)), []).append((reason, place))
    ranked = sorted(groups.items(), key=lambda item: -len(item[1]))
    rows = [[len(cases), what, cases[0][1], cases[0][0]] for (what, _), cases in ranked]
    _listing(["count", subject, "first at", "reason"], rows)


def _listing(columns: list[str], rows: list[list[Any]]) -> None:
    if rows:
        terminal.table(columns, rows[:ROWS_SHOWN], numeric=[columns[0], "inputs", "outputs"])
    if len(rows) > ROWS_SHOWN:
        terminal.say(f"... and {len(rows) - ROWS_SHOWN} more. --json lists everything.", "dim")
