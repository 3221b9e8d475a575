"""Each converter against Paddle. The ops of a family are the outputs of one program."""

import re

import numpy as np
import pytest

import fusewright as fw
from tests.formats.paddle.oracle import assert_same, normal, runner

FAMILIES = {
    "functions": """
        [f(x) for f in (paddle.abs, paddle.sign, paddle.exp, paddle.erf, paddle.sin, paddle.cos)]
        [f(x) for f in (paddle.atan, paddle.sinh, paddle.cosh, paddle.asinh, paddle.square)]
        [f(x.tanh() * 0.9) for f in (paddle.asin, paddle.acos, paddle.atanh, paddle.tan)]
        [f(x.abs() + 1) for f in (paddle.log, paddle.log2, paddle.log10, paddle.acosh)]
        [f(x.abs() + 1) for f in (paddle.sqrt, paddle.rsqrt, paddle.reciprocal)]
        [f(x * 1e-6) for f in (paddle.log1p, paddle.expm1)], paddle.log1p(x.abs()), x.expm1()
        [f(x * 3) for f in (paddle.floor, paddle.ceil, paddle.round, paddle.trunc)]
        paddle.round(constant([-2.5, -0.5, 0.5, 1.5, 2.5]) + x.sum() * 0)
        [f(x.log() / x.round()) for f in (paddle.isnan, paddle.isinf, paddle.isfinite)]
        [f(x * 4) for f in (F.relu, F.relu6, F.sigmoid, F.hardswish, F.hardsigmoid, F.hardtanh)]
        [f(x * 4) for f in (F.swish, F.silu, F.mish, F.gelu, F.selu, F.softsign, F.log_sigmoid)]
        [f(x) for f in (F.hardshrink, F.softshrink, F.tanhshrink, F.thresholded_relu, paddle.stanh)]
        F.gelu(x, True), F.leaky_relu(x, 0.3), F.elu(x, 0.5), F.celu(x, 2.0), F.softplus(x, 2, 1)
        F.prelu(x, weight(1)), F.prelu(x, weight(4)), F.prelu(x, weight(4), "NCHW"), F.glu(x, 1)
        F.dropout(x, 0.2, training=False, mode="downscale_in_infer"), F.dropout(x, training=False)
        legacy: [op("mish", attrs={"threshold": t}, X=x * 9) for t in (-1.0, 0.5, 15.0)]
        pir: [paddle._C_ops.mish(x * 9, threshold) for threshold in (-1.0, 0.5, 15.0)]
        legacy: op("hard_swish", attrs={"threshold": 4.0, "scale": 5.0, "offset": 2.0}, X=x)
        pir: paddle.incubate.nn.functional.swiglu(m), paddle.round(x, 1)
    """,
    "arithmetic": """
        x + weight(4, 1, 1), x - x[:1], x * 2.5, 1 / x, x / (x.abs() + 1), x.abs() ** x, x**2
        paddle.maximum(x, -x), paddle.minimum(x, x[0]), x.clip(-0.5, 1), x.clip(max=m[0, 0])
        paddle.scale(x, 2, 3, bias_after_scale=False), paddle.scale(x, m[0, :1], 1), n * 3 + 1
        n // 2, (n - 3) // 2, (n - 3) % 2, (n + 1) // (n - 7), x % 0.7, x % -0.7, n.clip(2), n**2
        x > 0, x >= x[0], x < 1, x <= 0, n == 1, n != 1, paddle.equal_all(x, x), (x > 0) & (x < 1)
        paddle.logical_or(x > 1, x < 0), paddle.logical_xor(x > 1, x > 0), paddle.logical_not(n)
        n & (n + 1), n | (n + 2), n ^ (n + 1), ~n, ~(n > 1), paddle.add_n([x, x, x])
        paddle.where(x > 0, x, x * x), x.masked_fill(x > 0, 2.0)
        paddle.fmax(x.log(), -x), paddle.fmin(x, x.log()), x.logit(0.1)
        pir: paddle.lerp(x, x * x, 0.3)
        paddle.atan2(x, x.flip(1)), [(x * 3).astype(t) for t in ("int32", "bool", "float64")]
        legacy: op("elementwise_add", attrs={"axis": 1}, X=x, Y=weight(4))
        legacy: op("elementwise_sub", attrs={"axis": 0}, X=m[:, :4], Y=x)
    """,
    "creation": """
        paddle.shape(x), paddle.numel(x), paddle.is_empty(x), paddle.zeros_like(n), x.clone()
        paddle.full([2, paddle.shape(x)[2]], 1.5), paddle.full(paddle.shape(m), m[0, 0])
        paddle.full([2], 2**40 + 1, "int64"), paddle.full([], True, "bool"), paddle.ones([2, 3])
        paddle.full_like(x, 3, "int32"), paddle.full([2], float("-inf"))
        constant([[1, 2]], "int64")
        paddle.arange(paddle.shape(x)[3]), paddle.arange(5, 0, -2), paddle.arange(0.5, 2, 0.25)
        paddle.arange(n[0, 0] + 2), paddle.linspace(-1, 1, 5), paddle.eye(3), paddle.eye(2, 4)
        [paddle.arange(*a, dtype="int64") for a in ((0, 5, 1.5), (0, 4.5, 2), (5, -0.5, -1.5))]
        [paddle.arange(0, end, 0.1, "float32") for end in (0.3, 0.7, 1.1)]
        paddle.arange(0, m[0, 0] * 0 + 1.1, 0.1, "float32")
        pir: [closed_range(0, 6, step, t) for step in (2, 1.5, 2.5) for t in ("int64", "float32")]
        pir: closed_range(6, 0, -2, "int32"), closed_range(0, m[0, :1] * 0 + 3, 1.5, "float32")
        pir: paddle._C_ops.full_(m + 1, [2, 2], 3.0, paddle.float32, paddle.CPUPlace())
        legacy: op("one_hot_v2", attrs={"depth": 5, "dtype": 3}, X=n)
        paddle.meshgrid(m[0], m[:, 0]), F.one_hot(n, 5), paddle.tril(x, 1), paddle.triu(x, -1)
        F.sequence_mask(n[0], 5), F.sequence_mask(n[0] + 1, dtype="float32")
        legacy: op("fill_constant_batch_size_like", Input=x, attrs={"shape": [-1, 2], "value": 2.0})
    """,
    "layout": """
        x.reshape([0, -1]), x.reshape([paddle.shape(x)[0], 2, 2, -1]), x.reshape(paddle.shape(x))
        x.flatten(), x.flatten(1, 2), x.transpose([0, 2, 3, 1]), x[:, :1].squeeze(1), m.squeeze(1)
        x.unsqueeze([0, 2]), x.unsqueeze(-1), x.unsqueeze([3, 1]), weight(1, 3, 1).squeeze()
        paddle.concat([x, x * 2], -1), paddle.concat([x]), paddle.stack([m, m + 1], -1)
        paddle.split(x, 2, 1), paddle.split(m, [1, -1, 2], -1), paddle.unbind(x, 1), m.unstack(1)
        m[:1].expand([3, 2, -1]), m[:1].expand_as(m), m[0].expand(paddle.shape(m))
        m.tile([2, 1, 2])
        m.tile([paddle.shape(x)[3]]), m.repeat_interleave(2, 1), x.flip([1, -1])
        paddle.broadcast_tensors([m, m[:, :1]])
        x.roll([1, -2], [1, 3]), m.roll(3), x.roll(paddle.shape(x)[2:3] // 2, 2)
        F.pad(m, [1, 0, 2, 3], value=1.5), F.pad(x, paddle.shape(x).astype("int32") // 2)
        [F.pad(x, [1, 2, 0, 3], mode) for mode in ("constant", "reflect", "replicate", "circular")]
        F.pad(x, [1, 2, 0, 1], value=2, data_format="NHWC"), F.channel_shuffle(x, 2)
        F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, :4, :4].reshape([-1, 4, 4, 4]), 2)
        F.temporal_shift(x[:2], 2)
        F.pixel_shuffle(x.transpose([0, 2, 3, 1]), 2, "NHWC")
        F.unfold(x, [2, 3], [2, 1], 1, [1, 2])
        legacy: raw("flatten2", {"X": x}, {"Out": "float32", "XShape": "float32"}, axis=2)[0]
        legacy: op("expand", attrs={"expand_times": [2, 3]}, X=m)
    """,
    "indexing": """
        x[0], x[-1], x[:, -1, 1:], x[..., 1:-1], x[:, ::2, 1::3], x[..., ::-1], x[:, :, 4:0:-2]
        x[:, None, 1], x[:, :, : paddle.shape(x)[2] // 2], x[:, n[0, 0]], x[:, :, 100:], m[0, 0]
        x[:, n[0]], x[:, n[0], n[1]], m[m > 0], x[m[:, 0] > 0]
        [paddle.concat([m, m[:, a:z:-1]], 1) for a, z in ((4, -1), (-6, None), (-7, None))]
        paddle.concat([x, x[..., -7::-2], x[..., -2:-30:-1], x[..., 3:-1:-2]], 3)
        legacy: op("crop", attrs={"offsets": [0, 1]}, X=m, Y=weight(1, 2))
        paddle.crop(x, [1, 2, -1, 3], [1] * 4)
        paddle.gather(x, n[0], 1), paddle.index_select(x, n[0], -1)
        paddle.gather_nd(x[0], n[:, :2])
        paddle.take_along_axis(m, n, 1), paddle.index_sample(m, n), F.embedding(n, weight(5, 2), 1)
        legacy: op("lookup_table", W=weight(5, 2), Ids=n[:, :1])
        paddle.nonzero(x > 1), paddle.masked_select(x, x > 1)
    """,
    "assignment": """
        assigned(x, np.s_[:, 1:3], 2.0), assigned(x, np.s_[-1, :, ::2], 0), assigned(n, 0, 7)
        assigned(x, np.s_[:, 0], x[:, 1]), assigned(m, np.s_[:, 5:0:-2], weight(3))
        assigned(m, np.s_[:, n[0, 0]], m[:, 0]), assigned(m, np.s_[None, :, 1], m[None, :, 0])
        assigned(m, np.s_[:, 1:3], np.array([1, 2], "float32")), assigned(m, np.s_[...], 3)
        assigned(m, np.s_[:, 4:-1:-1], 2.0), assigned(m, np.s_[:, 4::-2], 2.0)
        pir: paddle.index_put(x[0], [n[0, :1], n[1, :1]], m[0, :1]), assigned(m, m > 0, 1.0)
        paddle.scatter(m.t(), constant([4, 1], "int64"), m.t()[:2])
        paddle.scatter(m.t(), n[0], m.t()[:3], overwrite=False)
        paddle.scatter_nd_add(m.t(), n[0].unsqueeze(1), m.t()[:3])
        paddle.put_along_axis(m, n[:, :1], 5.0, 1), paddle.put_along_axis(m, n, m[:, :3], 1, "add")
    """,
    "arrays": """
        paddle.tensor.array_read(array_of(m, m * 2, m), n[0, :1] % 3)
        paddle.tensor.array_length(array_of(m, m)), paddle.increment(m[0, :1] + 0)
        legacy: op("select_input", X=[m, m * 2], Mask=(m[0, :1] > 0).astype("int32"))
    """,
    "reduction": """
        [f(x, 1) for f in (paddle.sum, paddle.mean, paddle.max, paddle.min, paddle.prod)]
        x.sum(), x.mean([2, -1], keepdim=True), x.amax(0), x.amin(), (x > 0).sum(1), x.logsumexp(2)
        n.astype("int32").sum(), (x > 2).any(1), (x > -2).all([0, 1]), x.var(1)
        x.std([2, 3], False)
        [paddle.norm(x, p, 1) for p in (0, 1, 2, 3, np.inf)], paddle.norm(m, "fro")
        pir: F.normalize(x), paddle._C_ops.var(x, [1], True, True, 1.0)
        pir: paddle._C_ops.std(x, [2, 3], False, False, 0.0), paddle._C_ops.mean_all(x)
        x.argmax(1), x.argmin(-1, keepdim=True, dtype="int32"), x.argmax(), F.maxout(x, 2)
        x.cumsum(2), m.cumsum(), m.cumprod(1), paddle.topk(x, 2, 1)
        m.topk(n[0, 0] + 1, largest=False)
        paddle.argsort(n // 2, descending=True, stable=True)
        legacy: op("p_norm", attrs={"epsilon": 0.5, "axis": 1}, X=m)
        legacy: op("reduce_mean", attrs={"dim": [1], "in_dtype": 5, "out_dtype": 6}, X=x)
        x.argsort(), m.sort(0, descending=True)
    """,
    "linear": """
        m @ weight(6, 3), x @ x.transpose([0, 1, 3, 2]), paddle.matmul(m, m, True), m @ weight(6)
        paddle.matmul(m, m, False, True), paddle.bmm(m[None], m.t()[None]), paddle.mv(m, weight(6))
        paddle.dot(m, m), nn.Linear(6, 2)(m), paddle.addmm(weight(1, 2), m, weight(6, 2), 0.5, 2.0)
        paddle.einsum("nchw,nd->ndc", x, m), paddle.einsum("ij->j", m)
        pir: paddle._C_ops.linear_v2(m, weight(2, 6), weight(2), True)
        legacy: op("matmul", attrs={"transpose_Y": True, "alpha": 0.5}, X=m, Y=m)
        legacy: op("mul", attrs={"x_num_col_dims": 2}, X=weight(2, 4, 2, 3), Y=m[:2].t())
        legacy: op("fc", attrs={"activation_type": "relu"}, Input=m, W=weight(6, 2), Bias=weight(2))
    """,
    "normalization": """
        F.softmax(x, 1), F.log_softmax(x), F.layer_norm(m, 6, weight(6), weight(6))
        F.layer_norm(m.reshape([-1, 2, 3]), [2, 3], weight(6))
        F.batch_norm(x, weight(4), weight(4).exp(), weight(4), weight(4), epsilon=1e-3)
        F.batch_norm(m, weight(6), weight(6).exp(), weight(6), weight(6))
        F.batch_norm(last, weight(4), weight(4).exp(), weight(4), weight(4), data_format="NHWC")
        F.instance_norm(x, weight=weight(4), bias=weight(4)), F.instance_norm(x)
        F.group_norm(x, 2, weight=weight(4), bias=weight(4))
        F.group_norm(last, 2, data_format="NHWC")
        legacy: op("affine_channel", X=last, Scale=weight(4), Bias=weight(4))
        legacy: raw("lrn", {"X": x}, {"Out": "float32", "MidOut": "float32"}, n=3, alpha=0.1)[0]
        legacy: raw("norm", {"X": x}, {"Out": "float32", "Norm": "float32"}, axis=1)[0]
    """,
    "convolution": """
        F.conv2d(x, weight(6, 4, 3, 2), weight(6), [2, 1], [1, 0, 2, 1], [1, 2])
        [F.conv2d(x, weight(4, 1, 3, 3), None, 2, pad, groups=4) for pad in ("SAME", "VALID", 1)]
        F.conv2d(last, weight(2, 2, 3, 3), weight(2), padding=[1, 2], groups=2, data_format="NHWC")
        F.conv1d(x[:, :, 0], weight(2, 4, 3), padding=1)
        F.conv3d(x[:, None], weight(2, 1, 2, 2, 2))
        F.conv2d_transpose(x, weight(4, 3, 3, 3), weight(3), 2, 1, 1)
        F.conv2d_transpose(x, weight(4, 1, 4, 4), stride=2, padding="SAME", groups=4)
        F.conv2d_transpose(x[:, :, :3, :3], weight(4, 2, 3, 3), stride=2, output_size=[8, 7])
        F.conv3d_transpose(x[:, None], weight(1, 2, 2, 2, 2), stride=2)
    """,
    "pooling": """
        F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 3, 2, ceil_mode=True)
        F.max_pool2d(x, 2, 2, "SAME")
        F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool1d(x[0], 2)
        F.avg_pool2d(last, [2, 3], data_format="NHWC"), F.max_pool3d(x[:, None], 2)
        F.max_pool2d(x[:, :, :1], 2), F.avg_pool2d(x[:, :, :2], 3, 3), F.max_pool2d(x, 6)
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
        [F.avg_pool2d(x, 3, 2, p, False, False) for p in ("SAME", [0, 2, 1, 0], [2, 0, 0, 1])]
        [F.avg_pool2d(x, 3, 2, p, True, False) for p in (0, [0, 1, 1, 0], [2, 0, 0, 1])]
        F.avg_pool2d(x, 2, 2, 1, True, False), F.avg_pool2d(x[:, :, :2], 3, 3, exclusive=False)
        F.avg_pool3d(x[:, None], 2, 2, "SAME", exclusive=False)
        [F.adaptive_avg_pool2d(x, size) for size in (1, [1, 3], [3, 9])]
        F.adaptive_avg_pool2d(x[:, :, :4, :4], 2), F.adaptive_max_pool2d(x, [2, 3])
    """,
    "resampling": """
        [F.interpolate(x, scale_factor=s) for s in (2, 0.5, [1.5, 3])], F.interpolate(x, [7, 3])
        F.interpolate(x, paddle.shape(x)[2:] * 2), F.interpolate(x, [paddle.shape(x)[3], 8])
        F.interpolate(last, scale_factor=2, data_format="NHWC")
        F.interpolate(x, [2, 3], mode="area")
        [F.interpolate(x, [9, 4], None, "bilinear", corners) for corners in (False, True)]
        F.interpolate(x, [9, 4], mode="bilinear", align_mode=1)
        F.interpolate(x, [1, 1], mode="bilinear")
        F.interpolate(x, scale_factor=1.5, mode="bilinear")
        [F.interpolate(x, [9, 4], None, "bicubic", corners) for corners in (False, True)]
        F.interpolate(x[0], [8], mode="linear", data_format="NCW")
        F.interpolate(x[None], [3, 4, 9], mode="trilinear", data_format="NCDHW")
        F.interpolate(x, [1, 4], mode="bicubic")
        F.interpolate(x[None], [1, 1, 3], mode="trilinear")
        F.interpolate(x[0], [1], mode="linear", data_format="NCW")
        [F.interpolate(x, None, s, k) for s in (0.22, 1.13) for k in ("bilinear", "bicubic")]
        F.interpolate(x, None, 1.13), F.interpolate(x[:, :, :4, :4], None, 1.2, "bilinear")
        F.interpolate(x, None, [1.1, 2], "bilinear"), F.interpolate(x[0], None, 1.1, "linear")
        legacy: op("nearest_interp", attrs={"scale": 2.0, "interp_method": "nearest"}, X=x)
    """,
    "sampling": """
        [F.grid_sample(x, last[..., :2], "bilinear", p, True) for p in ("zeros", "reflection")]
        [F.grid_sample(x, last[..., :2], "bilinear", p, False) for p in ("border", "reflection")]
        F.grid_sample(x, last[..., :2], "nearest", "zeros", False)
        [F.affine_grid(m[:2].reshape([2, 2, 3]), [2, 1, 3, 4], align) for align in (True, False)]
    """,
    "detection": """
        nms(boxes, F.sigmoid(x).flatten(2), 0.6, 8, 9, 0.3)
        nms(boxes, F.sigmoid(x).flatten(2), 0.5, -1, -1, 0.5, background=0)
        nms((boxes * 9).round(), F.sigmoid(x).flatten(2), 0.5, 1000, 100, 0.4, normalized=False)
        nms(boxes, F.sigmoid(x).flatten(2), 2.0, 10, 10, 0.5)
        detect.yolo_box(x.tile([1, 4, 1, 1]), sizes, [3, 4, 9, 7], 3, 0.4, 8, scale_x_y=1.1)
        detect.yolo_box(x.tile([1, 2, 1, 1]), sizes, [3, 4], 2, 0.3, 4, False, iou_aware=True)
        detect.prior_box(x, x.tile([1, 1, 4, 4]), [2.0, 4.0], [3.0, 6.0], [2.0], flip=True)
        detect.box_coder(boxes[0], [0.1, 0.1, 0.2, 0.2], boxes, "decode_center_size", False)
    """,
    "suppression": """
        matrix_nms(boxes, F.sigmoid(x).flatten(2), 0.5, 0.3, 9, 12)
        matrix_nms(boxes * 3, F.sigmoid(x).flatten(2), 0.6, 0.4, -1, -1, True, 1.5, -1, False)
        matrix_nms(boxes, F.sigmoid(x).flatten(2), 2.0, 0.3, 9, 12)[1]
        detect.nms(boxes[0], 0.3), detect.nms(boxes[1], 0.5, x[0, 0].flatten())
        proposals(x, boxes, sizes, pre_nms_top_n=30, post_nms_top_n=9, min_size=6.0)
        proposals(x, boxes, sizes, nms_thresh=0.3, pixel_offset=True)
        proposals(x, boxes, sizes, min_size=100.0)
    """,
    "regions": """
        [detect.roi_align(x, *regions(boxes), (2, 3), 0.9, -1, a) for a in (True, False)]
        detect.roi_align(x, *regions(boxes), 2, 0.5, 2), detect.roi_pool(x, *regions(boxes), (2, 3))
        detect.distribute_fpn_proposals(regions(boxes)[0], 2, 4, 3, 5, True, regions(boxes)[1])
        second_stage(x, boxes, sizes)
        detect.deform_conv2d(x, x.tile([1, 5, 1, 1])[:, :18], weight(3, 4, 3, 3), padding=1)
        deformed(x, weight(6, 2, 1, 2), stride=[2, 1], dilation=2, deformable_groups=2, groups=2)
        F.max_pool2d(x, 3, 2, 1, return_mask=True), F.max_pool3d(x[:, None], 2, return_mask=True)
        F.max_pool2d(x.round(), 2, ceil_mode=True, return_mask=True)
        F.max_unpool2d(*F.max_pool2d(m.reshape([-1, 1, 2, 3]), [2, 1], return_mask=True), [2, 1])
    """,
    "searching": """
        paddle.unique((x * 2).round(), True, True, True), paddle.unique(n, dtype="int32")
        [paddle.searchsorted(m.round().sort(), x[:, 0, 0].round(), right=r) for r in (False, True)]
        paddle.searchsorted(x[0, 0, 0].sort(), m / m.round(), out_int32=True)
        [simple("diagonal", x, offset=k, axis1=3, axis2=2) for k in (0, 2, -1)]
        tagged(x[:, 0, :, :3], n[:, 0] + 2), tagged(x[:, 1, :3, :3], n[:, 1], n % 3)
        [viterbi(x[:, 0, :, :4], n[:, k], ends) for k in (0, 1) for ends in (True, False)]
        paddle.index_add(x, n[0] // 2, 1, x[:, :3] * 2)
        simple("inverse", x[:, :, :4, :4] + paddle.eye(4).flip(0) * 4)
    """,
    "audio": """
        [paddle.signal.frame(x, 3, 2, axis=-1), paddle.signal.frame(halves, 8, 5, axis=0)]
        legacy: spectrum(m, axes=[1], normalization="ortho", forward=True, onesided=True)
        pir: [paddle.fft.rfft(m, norm=how).abs() for how in ("backward", "ortho", "forward")]
        pir: paddle.as_real(paddle.fft.fft(x, axis=1)), paddle.fft.ihfft(m).imag()
        pir: paddle.signal.stft(halves, 32, 8).real()
        pir: paddle.signal.stft(halves[None], 16, center=False, normalized=True).abs()
    """,
    "quantization": """
        legacy: qdq(x, [2.0]), qdq(x, [1.0, 2.0, 3.0, 0.5], axis=1), qdq(x, [2.0], bits=4)
        linear_quant("quantize_linear", halves, constant([127.0]))
        linear_quant("quantize_linear", halves, constant([127.0]), round_type=1)
        linear_quant("quantize_linear", halves, constant([63.75]), levels=(0, 255))
        linear_quant("quantize_linear", halves, constant([100.0]), round_type=1, levels=(-5, 100))
        legacy: linear_quant("dequantize_linear", halves.round(), constant([3.0]), levels=(0, 255))
        legacy: linear_quant("dequantize_linear", weight(3, 2).round(), constant([1, 2]), axis=1)
        legacy: [fake_quant(f"fake_quantize{k}_abs_max", x) for k in ("", "_dequantize")]
        legacy: fake_quant("fake_quantize_dequantize_moving_average_abs_max", x, 2.0, is_test=True)
        legacy: fake_quant("fake_quantize_moving_average_abs_max", x, 2.0, is_test=True)
        legacy: fake_quant("fake_channel_wise_quantize_dequantize_abs_max", weight(3, 4))
        legacy: op("fake_dequantize_max_abs", attrs={"max_range": 127.0}, X=x, Scale=constant([3]))
        legacy: op("fake_channel_wise_dequantize_max_abs", X=m[:2], Scales=constant([1, 2]))
    """,
}
"""A line is one expression. One that starts with "pir:" or "legacy:" is for that format alone."""


def feed(batch, height, width):
    x, corner = normal(batch, 4, height, width), normal(batch, height * width, 2)
    return {
        "x": x,
        "last": np.ascontiguousarray(x.transpose(0, 2, 3, 1)),
        "m": normal(batch, 6),
        "n": (np.arange(batch * 3).reshape(batch, 3) + batch) % 4,
        "boxes": np.concatenate([corner, corner + 1 + np.abs(corner[:, ::-1])], -1),
        "sizes": np.full((batch, 2), [60, 45], np.int32),
        "halves": np.arange(-130, 130, 0.5, np.float32),
    }


FEEDS = [feed(2, 5, 7), feed(3, 8, 6)]


def expressions(family, suffix):
    other = "legacy: " if suffix == ".json" else "pir: "
    lines = map(str.strip, FAMILIES[family].strip().splitlines())
    return [re.sub(r"^\w+: ", "", line) for line in lines if not line.startswith(other)]


@pytest.mark.parametrize("family", FAMILIES)
def test_ops_match_paddle(oracle, family, tmp_path):
    texts = expressions(family, oracle.suffix)
    program, counts = oracle.export("write_program", tmp_path, texts, FEEDS)
    results = oracle.call("run", str(program), FEEDS)
    labels = [f"result {i} of {t}" for t, n in zip(texts, counts, strict=True) for i in range(n)]
    graph = fw.load(program)
    for way in ("reference", "onnx"):
        run = runner(way, graph, tmp_path)
        for given, expected in zip(FEEDS, results, strict=True):
            assert_same(run({v.name: given[v.name] for v in graph.inputs}), expected, labels)
