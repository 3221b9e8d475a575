"""Uses of the ops that stay whole, in our NumPy code or in `onnx.reference`: models and inputs."""

import itertools

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.formats.models import Fixed, floats, parse, single

USES = []
"""Each is a model and its inputs, which `test_whole_nodes` runs here and in ONNX Runtime."""
rng = np.random.default_rng(0)


def uses(make):
    USES.extend(make())


def every(**choices):
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def x(*shape):
    return floats(rng, *shape)


def strings(*words):
    return np.array(words, object)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def then(use, op, *more, **attrs):
    """`use` with one more node after it, as ONNX Runtime returns no narrow types."""
    model, feed = use
    graph, last = model.graph, model.graph.output[0].name
    graph.node.append(helper.make_node(op, [last, *more], [last + "_"], **attrs))
    graph.output[0].name += "_"
    return model, feed


FLOAT8 = [getattr(ml_dtypes, f"float8_{n}") for n in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
SMALL = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
EDGES = np.float32(
    [0, 1e-9, 0.002, 0.3, 0.5, 1, 1.0625, 1.5, 2.5, 7.5, 17, 240, 449, 465, 6e4, 1e9]
)
EDGES = np.concatenate([EDGES, -EDGES, np.float32([np.inf, -np.inf, np.nan])])


@uses
def casts():
    for kind, saturate in itertools.product(FLOAT8, (0, 1)):
        for opset, source in ((19, np.float32), (21, np.float64), (24, np.float32)):
            attrs = {"saturate": saturate, "opset": opset}
            yield then(single("Cast", [EDGES.astype(source)], to=code(kind), **attrs), "Cast", to=1)
        like = single("CastLike", [EDGES, Fixed([0], kind)], saturate=saturate)
        yield then(like, "Cast", to=1)
    for kind in SMALL:
        for numbers in (np.arange(-20, 20), np.float32([0, 0.25, 0.5, 0.75, 1, 1.25, -0.25])):
            yield then(single("Cast", [numbers], to=code(kind), opset=25), "Cast", to=6)
    for attrs in every(round_mode=["up", "down", "nearest"], saturate=[0, 1]):
        attrs |= {"to": TensorProto.FLOAT8E8M0, "opset": 24}
        yield then(single("Cast", [EDGES[1:16]], **attrs), "Cast", to=1)
    for kind in (np.int32, np.uint8, bool):
        numbers = np.int64([0, 1, 100, 255]).astype(kind)
        yield then(single("Cast", [numbers], to=TensorProto.BFLOAT16), "Cast", to=code(kind))
    for opset in (9, 21):
        for numbers in (EDGES, EDGES.astype(float) / 3, np.float16([0.1, 100, 1e-6])):
            yield single("Cast", [numbers], to=TensorProto.STRING, opset=opset)
        for numbers in (np.int64([0, -5, 2**62 + 1]), np.uint8([7, 200]), np.array([True, False])):
            yield single("Cast", [numbers], to=TensorProto.STRING, opset=opset)
        for kind in (np.float32, np.float64, np.float16):
            words = strings("1", "-2.5", "1e-3", "+INF", "-inf", "NaN", " 7", "3E2")
            yield single("Cast", [words], to=code(kind), opset=opset)
        for kind in (np.int64, np.int32, np.int8, bool):
            words = strings("0", "-7", "100.5", "+3", str(2**62 + 1))
            yield single("Cast", [words], to=code(kind), opset=opset)
    yield single("CastLike", [np.float32([[1, 0.1]]), strings("")])
    yield single("CastLike", [strings("2.5"), x(1)])


@uses
def narrow_quantization():
    grids = [((), {}), ((4,), {"axis": 1}), ((3,), {"axis": -2})]
    for kind, (shape, attrs) in [
        *itertools.product(FLOAT8 + SMALL, grids),
        *itertools.product(SMALL, [((3, 2), {"axis": 1, "block_size": 3})]),
    ]:
        zero = np.zeros(shape) if kind in FLOAT8 else rng.integers(0, 2, shape)
        grid = [Fixed(rng.uniform(0.3, 0.6, shape), np.float32), Fixed(zero, kind)]
        numbers = x(3, 4) * np.float32([1, 3, 300, 1e10])
        attrs = attrs | {"opset": 25 if kind in SMALL[2:] else 21}
        for saturate in (1, 0) if kind in FLOAT8 else (1,):
            use = single("QuantizeLinear", [numbers / 1e2, *grid], saturate=saturate, **attrs)
            yield then(use, "DequantizeLinear", "x1", "x2", **attrs | {"opset": None})
    for kind in (FLOAT8[0], SMALL[0]):
        use = single("QuantizeLinear", [x(5), Fixed(0.1, np.float32)], output_dtype=code(kind))
        yield then(use, "DequantizeLinear", "x1")
    for kind, opset in ((FLOAT8[0], 19), (FLOAT8[2], 21)):
        yield single(
            "DequantizeLinear", [Fixed(x(5), kind), np.array(0.5, np.float16)], opset=opset
        )


@uses
def bit_casts():
    for numbers, kind in [(x(2, 3), np.int32), (np.int8([-1, 2]), np.uint8), (np.array(7), float)]:
        yield single("BitCast", [numbers], to=code(kind), opset=26)


@uses
def transforms():
    for opset, axis, length in itertools.product((17, 20), (None, 1, 2, -2), (None, 4, 7)):
        for parts, inverse, onesided in [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)]:
            bins = length // 2 + 1 if length and inverse and onesided else None
            operands = [x(2, bins or 5, bins or 6, parts), length and Fixed(length)]
            attrs = {"inverse": inverse, "onesided": onesided, "opset": opset}
            if opset < 20:
                yield single("DFT", operands, axis=axis, **attrs)
            else:
                yield single("DFT", operands + [Fixed(axis or 0)] * bool(axis), **attrs)
    yield single("DFT", [x(1, 8, 1), np.array([6]), np.array([1])], dynamic=[1])
    for (parts, onesided), windowed in itertools.product([(1, 1), (1, 0), (2, 0)], (0, 1)):
        signal, window = x(2, 4500, parts).astype(float), x(4200).astype(float)
        operands = [signal, Fixed(130), window if windowed else None, Fixed(4200)]
        yield single("STFT", operands, onesided=onesided, opset=17)
    yield single("STFT", [x(1, 8300).astype(float), Fixed([100]), Fixed(np.hanning(8192))])
    for bins, length, rate, low, high in [
        (8, 16, 8192, 0, 4096),
        (80, 400, 16000, 20, 7600),
        (40, 511, 22050, 125, 3800),
    ]:
        for kind in (None, TensorProto.DOUBLE):
            operands = [*map(np.array, (bins, length, rate, np.float32(low), np.float32(high)))]
            yield single("MelWeightMatrix", operands, output_datatype=kind)


@uses
def windows():
    for count, attrs in [
        (16, {}),
        (4, {"strides": [2, 1], "dilations": [1, 2]}),
        (30, {"pads": [1, 0, 0, 2]}),
    ]:
        yield single("Col2Im", [x(2, 12, count), np.int64([5, 6]), Fixed([2, 3])], **attrs)
    yield single("Col2Im", [x(1, 4, 4), Fixed([5]), Fixed([2])], opset=18)
    yield single("Col2Im", [x(1, 8, 12), Fixed([3, 3, 4]), Fixed([2, 2, 2])])
    for opset, rank, attrs in [
        (9, 2, {"strides": [2, 2]}),
        (11, 1, {}),
        (22, 3, {"strides": [1, 2, 2]}),
        (22, 2, {"strides": [2, 2], "pads": [1, 0, 0, 1]}),
    ]:
        pooled = x(2, 2, *[3] * rank)
        places = rng.permutation(pooled.size).reshape(pooled.shape)
        for shape in (None, np.int64([2, 2, *[7] * rank])):
            operands = [pooled, places, shape][: 2 + (shape is not None)]
            yield single("MaxUnpool", operands, kernel_shape=[2] * rank, opset=opset, **attrs)
    for opset, image, result, groups, shifts, attrs in [
        (19, (4, 5), (3, 3), 1, 1, {}),
        (22, (4, 5), (2, 3), 2, 1, {"strides": [2, 1], "pads": [1, 1, 0, 1], "dilations": [1, 2]}),
        (22, (1, 3), (2, 1), 1, 2, {"pads": [1, 0, 1, 0], "kernel_shape": [2, 3]}),
        (22, (3, 3), (2, 1), 2, 4, {}),
    ]:
        operands = [x(2, 4, *image), x(2, 4 // groups, 2, 3), x(2, 12 * shifts, *result) * 2]
        for more in ([], [x(2)], [None, x(2, 6 * shifts, *result)]):
            attrs |= {"group": groups, "offset_group": shifts, "opset": opset}
            yield single("DeformConv", operands + more, **attrs)
    rois = np.float32([[0, 0, 9, 7], [3, 2, 3.5, 2.5], [-4, -3, 20, 20], [4, 4, 4, 4]])
    for opset, shift in [(10, None), (15, None), (16, None), (21, "output_half_pixel")]:
        for attrs in every(mode=["avg", "max"], sampling_ratio=[0, 2]):
            attrs |= {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
            attrs |= {"coordinate_transformation_mode": shift, "opset": opset}
            yield single("RoiAlign", [x(2, 2, 5, 6), rois, np.int64([1, 0, 1, 0])], **attrs)
    yield single("RoiAlign", [x(1, 2, 5, 6), rois[:0], np.int64([])])


@uses
def determinants():
    for opset, shape in [(11, (3, 3)), (22, (2, 1, 4, 4)), (22, (2, 1, 1)), (22, (0, 2, 2))]:
        yield single("Det", [x(*shape)], opset=opset)
    yield single("Inverse", [x(2, 3, 3) + 3 * np.eye(3, dtype="f")], domain="com.microsoft")


@uses
def distinct_values():
    numbers = np.int64([[2, -1, 2, 0], [1, 1, 1, 3], [2, -1, 2, 0]])
    for attrs in every(axis=[None, 0, 1, -1], sorted=[None, 0]):
        for data in (numbers, np.float32(numbers[::-1, None]), numbers.astype(str).astype(object)):
            yield single("Unique", [data], outputs=4, opset=11, **attrs)
    for outputs in (1, 2, ["y", "", "", "counts"], ["y", "", "inverse"]):
        yield single("Unique", [numbers], outputs=outputs, sorted=0)
    yield single("Unique", [numbers[0, :0]], outputs=4)


@uses
def word_counts():
    numbers = rng.integers(0, 4, (3, 12))
    pool = [0, 1, 3, 0, 1, 2, 2, 3, 0, 1, 2, 3, 0, 0, 1]
    for attrs in every(mode=["TF", "IDF", "TFIDF"], max_skip_count=[0, 2]):
        for low, high, data, weighted in [
            (1, 1, numbers, 1),
            (1, 3, numbers.astype(str).astype(object), 1),
            (2, 2, np.int32(numbers[0]), 0),
            (2, 3, numbers[:, :2], 1),
            (1, 2, numbers[:1, :0], 0),
        ]:
            more = {"min_gram_length": low, "max_gram_length": high, "ngram_counts": [0, 3, 9]}
            more["ngram_indexes"] = [1, 0, 2, 5, 4, 3, 7, 6]
            more["weights"] = rng.uniform(1, 2, 8).tolist() if weighted else None
            words = data.dtype == object
            more["pool_strings" if words else "pool_int64s"] = [*map(str, pool)] if words else pool
            yield single("TfIdfVectorizer", [data], opset=9, **attrs, **more)


@uses
def texts():
    words = strings("Café", "CAFÉ", "the", "The", "the end", "", "Straße", "ΟΔΟΣ", "İz")
    for attrs in every(
        case_change_action=[None, "LOWER", "UPPER"],
        is_case_sensitive=[0, 1],
        stopwords=[None, ["the", "Café"]],
    ):
        for data in (words, words[None], strings("the", "the"), strings("the")[None]):
            yield single("StringNormalizer", [data], locale="C.UTF-8", **attrs)
    lines = strings(["a b  c ", "", " "], ["  é\tf\ng", "a--b-", "-"])
    for attrs in every(delimiter=[None, "", " ", "-", "--"], maxsplit=[None, 0, 1, 2]):
        yield single("StringSplit", [lines], outputs=2, **attrs)
    for data in (strings(), strings("a b").reshape(()), strings("")):
        yield single("StringSplit", [data], outputs=2)
    for pattern in ("", r"[A-Z]\w+", r"(?i)caf.|the", r"\p{Greek}+", "the|the end", ".*?"):
        yield single("RegexFullMatch", [words.reshape(3, 3)], pattern=pattern)
    for left, right in [(lines, words[:3]), (words[0, ...], words[1, ...]), (words[:0], words[:1])]:
        yield single("StringConcat", [left, right])
    yield single("Equal", [words[:, None], words], opset=19)
    yield single("Equal", [words[0, ...], words[0, ...]])
    yield single("Where", [np.array([[True], [False]]), lines, words[0, ...]], opset=9)
    lines = strings(["ab abc, a tree", ""], ["élan  x,vital", "ab"])
    for attrs in [
        {"tokenexp": "a|ab|[c-z]+"},
        {"tokenexp": r"\b\w+\b", "mincharnum": 2, "mark": 1},
        {"tokenexp": "."},
        {"tokenexp": "#", "mark": 1},
        {"separators": [" +", ",|, a"], "mincharnum": 2},
        {"separators": [""], "mark": 1},
    ]:
        attrs = {"mark": 0, "mincharnum": 1, "pad_value": "_"} | attrs
        yield single("Tokenizer", [lines], domain="com.microsoft", **attrs)


@uses
def hashes():
    words = strings("", "a", "four", "élan vital", "seven..")
    for attrs in every(seed=[None, 7, -1], positive=[None, 0]):
        for data in (words, np.int32([[3, -1]]), np.int64([2**40]), x(3)):
            yield single("MurmurHash3", [data], domain="com.microsoft", **attrs)


def learned(op, data, version=1, **attrs):
    model, feed = single(op, [data], domain="ai.onnx.ml", **attrs)
    model.opset_import[0].version = version
    return model, feed


LABELS = {
    "string": strings("a", "long one", "é", "a", "unknown"),
    "int64": np.int64([5, 0, -3, 5, 9]),
    "float": np.float32([0.1, np.nan, 0, 0.1, 7]),
}
"""Four labels of which one repeats, and one that is left out of the table."""


@uses
def labels():
    for version, keys, values, defaults in itertools.product((2, 4), LABELS, LABELS, (0, 1)):
        *results, default = LABELS[values][[2, 1, 0, 1, 4]].tolist()
        attrs = {f"keys_{keys}s": LABELS[keys][:4].tolist(), f"values_{values}s": results}
        attrs[f"default_{values}"] = default if defaults else None
        yield learned("LabelEncoder", LABELS[keys][None], version, **attrs)
    words, numbers, fractions = LABELS.values()
    for keys, values in [
        (words, np.int16([1, 2, 3, 4, 5])),
        (fractions.astype(float), words),
        (numbers, np.float64([0.1, 0.2, 0.3, 0.4, 0.5])),
    ]:
        given = {"keys_tensor": keys[:4], "values_tensor": values[:4], "default_tensor": values[4:]}
        tensors = {name: numpy_helper.from_array(data) for name, data in given.items()}
        yield learned("LabelEncoder", keys, 4, **tensors)
    for data in (words, np.int64([0, 3, 1, 4, -1])):
        yield learned("LabelEncoder", data, classes_strings=words[:4].tolist())
    table = {"cats_strings": words[:4].tolist(), "cats_int64s": [5, 0, -3, 1]}
    for data, more in itertools.product(
        (words, numbers), ({}, {"default_int64": 7, "default_string": "?"})
    ):
        yield learned("CategoryMapper", data, **table, **more)
    yield learned("OneHotEncoder", x(4, 3) * 2, cats_int64s=[1, -1, 0])
    yield learned("OneHotEncoder", numbers, cats_int64s=[9, 5, 0, -3], zeros=0)
    yield learned("OneHotEncoder", words[None], cats_strings=["é", "a"])
    for scores in (x(2, 3), x(3), x(0, 3)):
        yield learned("ZipMap", scores, classlabels_strings=["b", "c", "a"])
        yield learned("ZipMap", scores, classlabels_int64s=[7, 1, 3])


def mapped(op, entries, kind, **attrs):
    model, _ = learned(op, x(1), **attrs)
    keys = TensorProto.STRING if isinstance(next(iter(entries)), str) else TensorProto.INT64
    values = helper.make_tensor_type_proto(code(kind), [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(keys, values))
    return model, {"x0": entries}


@uses
def maps():
    yield mapped("DictVectorizer", {"b": 0.1, "z": 5.0}, np.float32, string_vocabulary=["c", "b"])
    yield mapped("DictVectorizer", {4: 0.5, 1: 2.0}, np.float32, int64_vocabulary=[1, 2, 4])
    for attrs in every(cast_to=["TO_FLOAT", "TO_INT64", "TO_STRING"], max_map=[2, 6]):
        for form in ("DENSE", "SPARSE"):
            yield mapped("CastMap", {4: -2.75, 1: 0.1, 2: 3.0}, np.float32, map_form=form, **attrs)


def listed(text, opset=21, **feed):
    """A model from its nodes. Its outputs are the names that start with y."""
    model = parse(f"g () => () {{ {text} }}", opset)
    for name, given in feed.items():
        many = isinstance(given, list)
        kind = code(given[0].dtype if many and given else np.float32 if many else given.dtype)
        declared = helper.make_tensor_type_proto(kind, None if many else given.shape)
        declared = helper.make_sequence_type_proto(declared) if many else declared
        model.graph.input.append(helper.make_value_info(name, declared))
    names = [name for node in model.graph.node for name in node.output if name.startswith("y")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model, feed


@uses
def sequences():
    items = [x(1, 2), x(3, 2), x(2, 2)]
    for at in map(np.array, (-3, -1, 0, 2, np.int32(1))):
        yield listed("y = SequenceAt(s, at)", 11, s=items, at=at)
        yield listed("y = SequenceErase(s, at)", 11, s=items, at=at)
    for at in map(np.array, (-3, -1, 0, 2, 3, [1])):
        yield listed("y = SequenceInsert(s, a, at)", s=items, a=x(4), at=at)
    yield listed("y = SequenceErase(s)  y2 = SequenceInsert(s, a)", s=items, a=x(4))
    yield listed("y = SequenceEmpty<dtype = 7>()")
    yield listed("y = SequenceLength(s)", s=items)
    yield listed("y = SequenceConstruct(a, b, a)", a=strings("a"), b=strings("b", "c"))
    for axis, new_axis in [(0, 0), (-1, 0), (2, 1), (-3, 1), (-1, 1)]:
        text = f"y = ConcatFromSequence<axis = {axis}, new_axis = {new_axis}>(s)"
        yield listed(text, s=[x(2, 3), x(2, 3)])
    for attrs in every(axis=[0, -1], keepdims=[0, 1], opset=[11, 24]):
        for split in (None, np.array(2), np.int32([1, 0, 4]), np.array(9), np.array([5])):
            if attrs["keepdims"] or split is None or split.ndim:  # Else ONNX Runtime fails.
                yield single("SplitToSequence", [x(5, 5), split], **attrs)
    yield single("SplitToSequence", [x(3)], keepdims=0)
    body = "body = f (float[?, ?] p, float[?, ?] q) => (float[?, ?] r, int64[2] n)"
    body += "{ r = Add(p, q)  n = Shape(p) }"
    for other in (items, x(1, 2)):
        yield listed(f"y, y2 = SequenceMap<{body}>(s, t)", s=items, t=other)
    body = "body = f (float[?, ?] p) => (float[?, ?] r) { r = Mul(p, a) }"
    for given in (items, []):
        yield listed(f"y = SequenceMap<{body}>(s)", s=given, a=x(2))


@uses
def optionals():
    both = "o = Optional(a)  y = OptionalHasElement(o)  y2 = OptionalGetElement(o)"
    for opset, given in itertools.product((15, 18), (x(2), [x(2), x(1)])):
        yield listed(both, opset, a=given)
    yield listed("y = OptionalHasElement(a)  y2 = OptionalGetElement(a)", a=x(2))
    yield listed("y = Optional(a)", a=x(2))
    model, feed = listed("o = Optional()  y = OptionalHasElement(o)  y2 = Identity(o)")
    kind = helper.make_attribute("type", helper.make_tensor_type_proto(1, [2]))
    model.graph.node[0].attribute.append(kind)
    yield model, feed
