"""Small networks with the structure of Paddle's published ones. Only `exporter` imports this."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.nn.quant.format import LinearDequanter, LinearQuanter

from tests.formats.paddle.legacy_functions import raw


def randomize(layer):
    """Biases and statistics start as zeros and ones, which would hide a mix-up among them."""
    rng = np.random.default_rng(0)
    for part in layer.sublayers():
        if hasattr(part, "_dropout_state") and not paddle.framework.use_pir_api():
            part._dropout_state = paddle.zeros([1], "uint8")  # Unset, it breaks a legacy export.
    for tensor in layer.parameters():
        values = tensor.numpy()
        if (
            "quant" not in tensor.name
            and values.dtype == np.float32
            and values.size
            and values.min() == values.max()
        ):
            tensor.set_value(values + rng.uniform(-0.2, 0.2, values.shape).astype(np.float32))


def constant(values, dtype="float32"):
    return paddle.assign(np.array(values, dtype))


def weight(*shape):
    return paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Normal())


def array_of(*tensors):
    return paddle.tensor.create_array("float32", list(tensors))


def assigned(x, where, value):
    return paddle.static.setitem(x + 0, where, value)


def closed_range(start, end, step, dtype):
    limits = [v if paddle.is_tensor(v) else constant([v]) for v in (start, end, step)]
    return paddle._C_ops.range_v2(*limits, getattr(paddle, dtype), paddle.CPUPlace())


def op(kind, slot="Out", attrs=None, **inputs):
    return raw(kind, inputs, {slot: "float32"}, **attrs or {})[0]


def nms(boxes, scores, least, per_class, per_image, overlap, normalized=True, background=-1):
    attrs = {
        "score_threshold": least,
        "nms_top_k": per_class,
        "keep_top_k": per_image,
        "nms_threshold": overlap,
        "normalized": normalized,
        "nms_eta": 1.0,
        "background_label": background,
    }
    if paddle.framework.in_dynamic_or_pir_mode():
        return paddle._C_ops.multiclass_nms3(boxes, scores, None, *attrs.values())
    outputs = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    return raw("multiclass_nms3", {"BBoxes": boxes, "Scores": scores}, outputs, **attrs)


def matrix_nms(*arguments):
    return paddle.vision.ops.matrix_nms(*arguments, return_index=True)


def regions(boxes):
    """Boxes that reach past a small image, and how many each image has: 1, 2, and so on."""
    counts = paddle.arange(1, paddle.shape(boxes)[0] + 1, dtype="int32")
    return boxes[0, : counts.sum()] * 3 + 1, counts


def proposals(x, boxes, sizes, **options):
    anchors = (boxes[0] * 8 + 20).unsqueeze([0, 2])
    given = x[:, :1], x, sizes.astype("float32"), anchors, anchors * 0 + 0.5
    return paddle.vision.ops.generate_proposals(*given, **options, return_rois_num=True)


def second_stage(x, boxes, sizes):
    """As in Faster R-CNN: proposals are pooled level by level. The last level gets none."""
    ops, (found, _, counts) = paddle.vision.ops, proposals(x, boxes, sizes, post_nms_top_n=5)
    levels, places, numbers = ops.distribute_fpn_proposals(found, 2, 5, 3, 14, rois_num=counts)
    pooled = [ops.roi_align(x, *level, 2, 0.125) for level in zip(levels, numbers, strict=True)]
    return paddle.gather(paddle.concat(pooled), places.flatten())


def deformed(x, filter, **options):
    """A deformable convolution with a mask, for two groups of two taps and a stride of [2, 1]."""
    mask = x[:, :, ::2, 2:]
    offset = paddle.concat([mask * 2, mask.flip(1)], 1)
    return paddle.vision.ops.deform_conv2d(x, offset, filter, mask=mask, **options)


def spectrum(x, **attrs):
    return op("abs", X=raw("fft_r2c", {"X": x}, {"Out": "complex64"}, **attrs)[0])


def viterbi(scores, lengths, include_bos_eos_tag):
    return paddle.text.viterbi_decode(scores, weight(4, 4), lengths, include_bos_eos_tag)


def tagged(emission, lengths, label=None):
    if paddle.framework.in_dynamic_or_pir_mode():
        return paddle._C_ops.crf_decoding(emission, weight(5, 3), label, lengths)
    inputs = {"Emission": emission, "Transition": weight(5, 3), "Length": lengths}
    inputs |= {} if label is None else {"Label": label}
    return raw("crf_decoding", inputs, {"ViterbiPath": "int64"})[0]


def simple(kind, x, **attrs):
    """An op whose function builds only PIR."""
    if paddle.framework.in_dynamic_or_pir_mode():
        return getattr(paddle, kind)(x, **attrs)
    return op(kind, "Output" if kind == "inverse" else "Out", attrs, Input=x)


def linear_quant(kind, x, scale, axis=-1, bits=8, round_type=0, levels=None):
    zero, top = paddle.zeros_like(scale), 2 ** (bits - 1) - 1
    qmin, qmax = levels or (-top - 1, top)
    attrs = {"quant_axis": axis, "bit_length": bits, "qmin": qmin, "qmax": qmax}
    attrs |= {"round_type": round_type, "is_test": True, "only_observer": False}
    if paddle.framework.in_dynamic_or_pir_mode():
        return getattr(paddle._C_ops, kind)(x, scale, zero, zero, zero, *attrs.values())[0]
    return op(kind, "Y", attrs, X=x, Scale=scale, ZeroPoint=zero)


def qdq(x, scale, **how):
    levels = linear_quant("quantize_linear", x, constant(scale), **how)
    return linear_quant("dequantize_linear", levels, constant(scale), **how)


def fake_quant(kind, x, scale=None, **attrs):
    """An op of Paddle's older quantizers. It ends in the name of how it finds its scale."""
    inputs = {"X": x} if scale is None else {"X": x, "InScale": constant([scale])}
    return raw(kind, inputs, {"Out": "float32", "OutScale": "float32"}, **attrs)[0]


class ConvBlock(nn.Sequential):
    def __init__(self, before, after, size=1, stride=1, groups=1):
        conv = nn.Conv2D(before, after, size, stride, size // 2, groups=groups, bias_attr=False)
        super().__init__(conv, nn.BatchNorm2D(after), nn.Hardswish())


class Excite(nn.Layer):
    def __init__(self, channels):
        super().__init__()
        self.down, self.up = nn.Conv2D(channels, 4, 1), nn.Conv2D(4, channels, 1)

    def forward(self, x):
        return x * F.hardsigmoid(self.up(F.relu(self.down(F.adaptive_avg_pool2d(x, 1)))))


class Recogniser(nn.Layer):
    """A CRNN: convolutions, two recurrent layers, and a class for each column."""

    def __init__(self, cell, **options):
        super().__init__()
        self.features = nn.Sequential(ConvBlock(3, 8, 3, 2), Excite(8), nn.MaxPool2D(2, 2))
        self.rnn = cell(8, 6, num_layers=2, direction="bidirectional", **options)
        self.classes = nn.Linear(12, 10)

    def forward(self, x):
        columns, state = self.rnn(self.features(x).squeeze(2).transpose([0, 2, 1]))
        return F.softmax(self.classes(columns)), state


class Padded(nn.Layer):
    """A recurrent layer over sequences of different lengths."""

    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, lengths):
        return self.rnn(x, sequence_length=lengths)


class Encoder(nn.Layer):
    """BERT's embeddings, mask, encoder and pooler."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16, padding_idx=0), nn.Embedding(20, 16)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu"), 2)
        self.norm, self.pooler = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, ids):
        ones = paddle.ones_like(ids)
        x = self.norm(self.words(ids) + self.places(paddle.cumsum(ones, 1) - ones))
        x = self.layers(x, ((ids == 0).astype("float32") * -1e4).unsqueeze([1, 2]))
        return x, paddle.tanh(self.pooler(x[:, 0]))


def partition(x, size, window, channels):
    x = x.reshape([-1, size // window, window, size // window, window, channels])
    return x.transpose([0, 1, 3, 2, 4, 5]).reshape([-1, window * window, channels])


class SwinBlock(nn.Layer):
    """A block on 8x8 tokens of 16 channels, with windows of 4x4 and two heads."""

    def __init__(self, shift):
        super().__init__()
        self.shift, self.norm = shift, nn.LayerNorm(16)
        self.qkv, self.project = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.table = self.create_parameter([49, 2])
        self.register_buffer("places", paddle.randint(0, 49, [256]))

    def mask(self):
        regions = paddle.zeros([1, 8, 8, 1])
        regions[:, 4:6] = 1
        regions[:, 6:] = 2
        regions[:, :, -4:-2] += 3
        regions[:, :, -2:] += 6
        ids = partition(regions, 8, 4, 1).squeeze(-1)
        apart = ids.unsqueeze(1) - ids.unsqueeze(2)
        return paddle.where(apart != 0, paddle.full_like(apart, -100), apart)

    def forward(self, x):
        batch = paddle.shape(x)[0]
        y = self.norm(x).reshape([batch, 8, 8, 16])
        y = partition(paddle.roll(y, (-self.shift, -self.shift), (1, 2)), 8, 4, 16)
        qkv = self.qkv(y).reshape([paddle.shape(y)[0], 16, 3, 2, 8]).transpose([2, 0, 3, 1, 4])
        bias = paddle.index_select(self.table, self.places).reshape([16, 16, 2])
        scores = paddle.matmul(qkv[0] * 8**-0.5, qkv[1], transpose_y=True)
        scores += bias.transpose([2, 0, 1]).unsqueeze(0)
        if self.shift:
            scores = scores.reshape([paddle.shape(y)[0] // 4, 4, 2, 16, 16])
            scores = (scores + self.mask().unsqueeze([0, 2])).reshape([-1, 2, 16, 16])
        y = (F.softmax(scores) @ qkv[2]).transpose([0, 2, 1, 3]).reshape([0, 16, 16])
        y = self.project(y).reshape([-1, 2, 2, 4, 4, 16]).transpose([0, 1, 3, 2, 4, 5])
        y = paddle.roll(y.reshape([-1, 8, 8, 16]), (self.shift, self.shift), (1, 2))
        x = x + y.reshape([batch, 64, 16])
        return x + self.mlp(x)


class Swin(nn.Layer):
    def __init__(self):
        super().__init__()
        self.patches, self.blocks = nn.Conv2D(3, 16, 4, 4), nn.Sequential(*map(SwinBlock, (0, 2)))
        self.merge = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 32, bias_attr=False))

    def forward(self, x):
        x = self.blocks(self.patches(x).flatten(2).transpose([0, 2, 1])).reshape([-1, 8, 8, 16])
        parts = [x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]]
        x = self.merge(paddle.concat(parts, -1).reshape([-1, 16, 64]))
        return F.adaptive_avg_pool1d(x.transpose([0, 2, 1]), 1).flatten(1)


class PicoDet(nn.Layer):
    """Two levels, distances as distributions, anchors made in the graph, and NMS."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(ConvBlock(3, 8, 3, 2), ConvBlock(8, 8, 5, 2, groups=8))
        self.deeper = nn.Sequential(ConvBlock(8, 8, 3, 2, groups=8), Excite(8))
        self.mix, self.head = ConvBlock(16, 8), nn.Conv2D(8, 3 + 1 + 16, 1)

    def level(self, x, stride):
        classes, quality, spans = paddle.split(self.head(x), [3, 1, -1], 1)
        scores = (F.sigmoid(classes) * F.sigmoid(quality) + 1e-9).sqrt().flatten(2)
        spans = F.softmax(spans.transpose([0, 2, 3, 1]).reshape([-1, 4]))
        reach = F.linear(spans, paddle.linspace(0, 3, 4)).reshape([paddle.shape(x)[0], -1, 4])
        rows, columns = (paddle.arange(paddle.shape(x)[axis]).astype("float32") for axis in (2, 3))
        points = paddle.stack(paddle.meshgrid(rows + 0.5, columns + 0.5)[::-1], -1).reshape([-1, 2])
        before, after = paddle.split(reach, 2, -1)
        return paddle.concat([points - before, points + after], -1) * stride, scores

    def forward(self, image, scale_factor):
        fine = self.stem(image)
        coarse = self.deeper(fine)
        fine = self.mix(paddle.concat([F.interpolate(coarse, scale_factor=2.0), fine], 1))
        (near, low), (far, high) = self.level(fine, 4), self.level(coarse, 8)
        down, across = paddle.split(scale_factor, 2, -1)
        scale = paddle.concat([across, down, across, down], -1).reshape([-1, 1, 4])
        boxes, scores = paddle.concat([near, far], 1) / scale, paddle.concat([low, high], -1)
        found, _, counts = nms(boxes, scores, 0.3, 30, 10, 0.5)
        return found, counts


class Branches(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = x
        if x.mean() > 0:
            extra = self.linear(x)
            y, z = extra + 1, x[:1]
            if x.max() > 3:
                y = y * 2
        else:
            z = paddle.concat([x, x])
        if paddle.shape(x)[0] > 2:
            y = F.relu(y)
        return y, z


class Decoder(nn.Layer):
    """Loops that grow a tensor, fill one in, and append to a list, one of them until a result."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)

    def forward(self, x):
        state, grown, steps = x, x.unsqueeze(1), []
        table = paddle.zeros([paddle.shape(x)[0], 6, 4])
        for i in range(paddle.shape(x)[0] + 1):
            output, state = self.cell(x, state)
            grown = paddle.concat([grown, output.unsqueeze(1)], 1)
            table[:, i, :] = output
            steps.append(output)
        y, count = x + 1, paddle.zeros([], "int64")
        while y.abs().sum() < 30:
            y, count = y * 2, count + 1
            if count > 2:
                break
        return grown, table, paddle.stack(steps, 1), paddle.concat(steps, 1), y, count


class Quantized(nn.Layer):
    """As `paddle.quantization` leaves a network: whole-numbered weights, and Q/DQ on the inputs."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2D(3, 8, 3), nn.Linear(128, 5)
        self.first, self.second = (self.quantizer(paddle.to_tensor([top])) for top in (2.5, 4.0))
        tops = self.conv.weight.abs().max([1, 2, 3])
        self.conv.weight.set_value((self.conv.weight / tops.reshape([-1, 1, 1, 1]) * 127).round())
        self.filters = LinearDequanter(tops, paddle.zeros_like(tops), quant_axis=0)
        self.matrix = self.quantizer(self.linear.weight.abs().max(0), quant_axis=1)

    def quantizer(self, tops, **axis):
        zeros = paddle.zeros_like(tops)
        return nn.Sequential(*(f(tops, zeros, **axis) for f in (LinearQuanter, LinearDequanter)))

    def forward(self, image):
        x = F.relu(F.conv2d(self.first(image), self.filters(self.conv.weight), self.conv.bias))
        weights = self.matrix(self.linear.weight)
        return F.linear(self.second(x.flatten(1)), weights, self.linear.bias)
