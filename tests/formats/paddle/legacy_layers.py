"""Paddle's ops on LoD, and its frozen quantized layers. Only `exporter` imports this."""

import numpy as np
import paddle

from tests.formats.paddle.legacy_functions import raw
from tests.formats.paddle.networks import constant, fake_quant, op, weight


def _add(kind, inputs, outputs, **attrs):
    given = {slot: tensor for slot, tensor in inputs.items() if tensor is not None}
    return raw(kind, given, dict.fromkeys(outputs.split(), "float32"), **attrs)


def gru(x, h0=None, biased=True, **attrs):
    inputs = {"Input": x @ weight(x.shape[1], 9), "H0": h0, "Weight": weight(3, 9) * 0.5}
    inputs["Bias"] = weight(1, 9) if biased else None
    return _add("gru", inputs, "BatchGate BatchResetHiddenPrev BatchHidden Hidden", **attrs)[3]


def lstm(x, first=None, use_peepholes=True, **attrs):
    inputs = {"Input": x @ weight(x.shape[1], 12), "Weight": weight(3, 12) * 0.5}
    inputs |= {"H0": first, "C0": first, "Bias": weight(1, 21 if use_peepholes else 12)}
    outputs = "Hidden Cell BatchGate BatchCellPreAct"
    return _add("lstm", inputs, outputs, use_peepholes=use_peepholes, **attrs)[:2]


def pool(x, kind):
    return _add("sequence_pool", {"X": x}, "Out MaxIndex", pooltype=kind, pad_value=7.0)[0]


def conv(x, length, start):
    attrs = {"contextLength": length, "contextStart": start}
    return op("sequence_conv", attrs=attrs, X=x, Filter=weight(length * x.shape[1], 2))


def crf(emission, label=None):
    tags = emission.shape[1]
    inputs = {"Emission": emission, "Transition": weight(tags + 2, tags)}
    inputs |= {} if label is None else {"Label": label}
    return raw("crf_decoding", inputs, {"ViterbiPath": "int64"})[0]


def tagger(words):
    """LAC's network: two bidirectional layers and a conditional random field."""
    x = op("lookup_table", Ids=words, W=weight(10, 4))
    for _ in range(2):
        x = paddle.concat([gru(x, is_reverse=way) for way in (False, True)], 1)
    return crf(x @ weight(6, 5) * 3)


def frozen(kind, x, shape, axis=None, channels=1, **attrs):
    """A layer as post-training quantization leaves it. `axis` is that of the weights' channels."""
    levels = np.random.default_rng(0).integers(-127, 128, shape)
    whole = paddle.nn.initializer.Assign(levels.astype(np.float32))
    w = paddle.create_parameter(shape, "float32", default_initializer=whole)
    tops = constant(np.linspace(1, 2, shape[axis or 0]))
    scale = constant([2.5])
    x = fake_quant("fake_quantize_range_abs_max", x, 2.5, is_test=True)
    slots = ("Input", "Filter", "Output") if "conv" in kind else ("X", "Y", "Out")
    y = op(kind, slots[2], attrs, **{slots[0]: x, slots[1]: w})
    if axis is None:
        return op("fake_dequantize_max_abs", attrs={"max_range": 9000.0}, X=y, Scale=scale)
    attrs = {"quant_bits": [8, 8], "quant_axis": axis, "x_num_col_dims": channels}
    return op("fake_channel_wise_dequantize_max_abs", attrs=attrs, X=y, Scales=[tops, scale])
