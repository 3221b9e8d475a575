"""`quantize`: from a float model and some data to an int8 model."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from fusewright.errors import InputError
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ops.fused import PRODUCTS
from fusewright.passes.standard import CLEAN_UP
from fusewright.quant.blockwise import quantize_blocks
from fusewright.quant.calibration import Encoding, calibrate
from fusewright.quant.conversion import Quantized, QuantPlan
from fusewright.quant.fidelity import Comparison, spare_layers
from fusewright.quant.finetuning import Finetuner, Finetuning
from fusewright.quant.layers import QUANTIZED, Layer, find_layers, layer_name, obstacle, prepare
from fusewright.quant.pairs import LEVELS, top_level
from fusewright.quant.ranges import DEFAULT_METHOD, METHODS
from fusewright.quant.report import Choice, QuantReport
from fusewright.quant.samples import Sample, Spool, Tracker, checked, silently
from fusewright.quant.search import Metric, hold_budget, require_metric, split
from fusewright.quant.weights import round_weights
from fusewright.runtime.threads import thread_count

FEW_CHANNELS = 8
"""With fewer inputs to each sum, a layer cannot fill the integer dot-product instructions."""
FEW_WEIGHTS = 256
"""With fewer weights, rounding a layer's input takes longer than int8 saves."""


def quantize(
    model: Any,
    data: Iterable[Sample] | None = None,
    *,
    max_drop: float | None = None,
    metric: Metric | None = None,
    calibration: str = DEFAULT_METHOD,
    weight_bits: int = 8,
    block: int | None = None,
    finetune: bool = False,
    labels: Any = None,
    epochs: int | None = None,
    lr: float | None = None,
    quiet: bool = False,
) -> Graph:
    """`model` with int8 layers, as standard Q/DQ nodes. Prints what it chose unless `quiet`.

    `data` is an iterable of input dicts, which is read once. Without it only matrix products are
    quantized, with a step for each row found at run time. `calibration` is "mse", "percentile"
    or "minmax". With fewer `weight_bits`, the weights use only part of int8's range.

    With data, the agreement with float32 is measured. If it is poor, a few layers that cause much
    of the error stay float, unless `max_drop`, `finetune` or `weight_bits` is given.

    With `block`, only the weights of matrix products are rounded, to 4 or 8 `weight_bits` with a
    scale for each `block` of them, and they are stored packed. That takes no data.

    With `max_drop`, a quarter of `data` is held out, and layers go back to float until the metric
    falls by no more than that on it. `metric(float_outputs, outputs)` scores one sample, higher
    being better; if it has a parameter `index`, that gets the sample's position in `data`. The
    default is agreement with float32 in the worst output channel.

    With `finetune`, the result is trained for some `epochs`, from the rate `lr` down: on `labels`,
    an array with an entry for each row of `data`, or else to give the float model's outputs.
    """
    tuning = Finetuning.of(finetune, labels, epochs, lr)
    graph, report = quantize_with_report(
        model,
        data,
        max_drop,
        metric,
        calibration,
        weight_bits=weight_bits,
        block=block,
        tuning=tuning,
    )
    if not quiet:
        print(report)
    return graph


def quantize_with_report(
    model: Any,
    data: Iterable[Sample] | None,
    max_drop: float | None,
    metric: Metric | None,
    method: str,
    threads: int | None = None,
    progress: Tracker = silently,
    *,
    weight_bits: int = 8,
    block: int | None = None,
    tuning: Finetuning | None = None,
) -> tuple[Graph, QuantReport]:
    if block is not None:
        if any(given is not None for given in (data, max_drop, metric, tuning)):
            raise InputError(
                "Weights in blocks are rounded without data, a budget or fine-tuning. "
                "Leave those out, or else block."
            )
        return quantize_blocks(model, weight_bits, block, progress)
    _check_options(data, max_drop, metric, method)
    top = top_level(weight_bits)
    if tuning and data is None:
        raise InputError("Fine-tuning needs data to train on. Give some samples.")
    threads = thread_count(threads)
    graph = prepare(model, CLEAN_UP)
    samples = Spool(() if data is None else checked(graph, data))
    holds_out = tuning or max_drop is not None
    calibrating, judging = split(len(samples)) if holds_out else [range(len(samples))] * 2
    tuner = tuning and Finetuner(graph, samples, tuning, threads, progress)

    layers = find_layers(graph)
    reasons = {layer.node: why for layer in layers if (why := _slowness(layer))}
    convolved = {y.x for y in layers if y.is_conv and y.node not in reasons and data is not None}
    for layer in layers:
        if layer.x in convolved and not layer.is_conv:
            reasons[layer.node] = "a convolution reads its input along another axis"
    layers = [layer for layer in layers if layer.node not in reasons]
    if data is None:
        encodings = {layer.x: Encoding() for layer in layers if not layer.is_conv}
    else:
        chosen = samples.pick(calibrating)
        encodings = calibrate(graph, layers, chosen, method, threads, progress) if layers else {}
    reasons |= {y.node: "its input needs calibration data" for y in layers if y.x not in encodings}
    layers = [layer for layer in layers if layer.x in encodings]
    weights = {
        layer: round_weights(layer, encodings[layer.x], top)
        for layer in progress(layers, "Rounding weights")
    }
    plan, budget = QuantPlan(graph, encodings, weights), None
    make = tuner if tuner and layers else lambda plan, layers: Quantized(plan, layers).graph

    if max_drop is None or not layers:
        result = make(plan, layers)
    else:
        result, budget, harm = hold_budget(plan, make, samples, max_drop, metric, threads, progress)
        for layer, drop in harm.items():
            reasons[layer.node] = f"returned for the budget; alone it causes a drop of {drop:.2g}"
    agreement = None
    if layers and data is not None:
        comparison = Comparison(graph, samples.pick(judging), threads, progress)
        if holds_out or top < LEVELS:
            agreement = comparison.measure(result)
        else:
            result, agreement, spared = spare_layers(plan, result, comparison)
            reasons |= {
                y.node: "it causes much of the error for little of the work" for y in spared
            }
    choices = [_choice(n, reasons, encodings) for n in graph.nodes if n.op.name in PRODUCTS]
    calibration, tuned = None if data is None else method, tuner.result if tuner else None
    count = len(calibrating)
    return result, QuantReport(choices, calibration, count, budget, weight_bits, tuned, agreement)


def _check_options(data: Any, max_drop: Any, metric: Metric | None, method: Any) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(f"There is no calibration {method!r}. Use one of: {', '.join(METHODS)}.")
    if max_drop is None:
        if metric is not None:
            raise InputError("A metric only serves to hold a budget. Give max_drop too.")
        return
    if not isinstance(max_drop, numbers.Real) or not 0 <= float(max_drop) < math.inf:
        raise InputError(f"max_drop must be a number from 0 up, like 0.01, not {max_drop!r}.")
    if data is None:
        raise InputError("max_drop needs data to measure the drop on. Give some samples.")
    if metric is not None:
        require_metric(metric)


def _slowness(layer: Layer) -> str | None:
    """Why the layer would be slower in int8, or None."""
    group, outputs, channels, taps = layer.filters.shape
    if group > 1:
        slow = channels < FEW_CHANNELS and not outputs == channels == 1
        return f"int8 is slower with fewer than {FEW_CHANNELS} channels a group" if slow else None
    if channels * taps < FEW_CHANNELS or outputs * channels * taps < FEW_WEIGHTS:
        return "int8 is slower for so small a layer"
    return None


def _choice(node: Node, reasons: Mapping[Node, str], encodings: Mapping[Value, Encoding]) -> Choice:
    name, op = layer_name(node), node.op.name
    if reason := obstacle(node) or reasons.get(node):
        return Choice(name, op, "int8" if reason is QUANTIZED else "float", reason)
    encoding = encodings[node.inputs[0]]
    if encoding.step:
        reason = "one calibrated step for its input"
    else:
        why = "there is no data" if encoding.mean is None else "its rows differ in size"
        reason = f"a step for each row of its input, as {why}"
    balanced = "" if encoding.factors is None else "; outlying channels are balanced"
    return Choice(name, op, "int8", reason + balanced)
