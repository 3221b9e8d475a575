"""The ops of ai.onnx.ml against ONNX Runtime, one at a time."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

import fusewright as fw
from fusewright.engine.models import to_onnx
from fusewright.scan.compare import compare
from tests.formats.models import Fixed, assert_same, floats, in_onnxruntime, single

rng = np.random.default_rng(0)
X = floats(rng, 37, 3)
HOLES = np.where(rng.random(X.shape) < 0.2, np.nan, np.round(X)).astype(np.float32)
WORDS = np.array([["ash", "yew"], ["", "oak"]], object)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def some(count):
    return floats(rng, count).tolist()


def model_of(op, *operands, version=3, **attrs):
    outputs = 2 if op.endswith("Classifier") else 1
    model, feed = single(op, operands, domain="ai.onnx.ml", outputs=outputs, dynamic=[0], **attrs)
    model.opset_import[0].version = version
    return model, feed


def agrees(model, feed, **options):
    expected = in_onnxruntime(model, feed)
    assert_same(fw.compile(model, **options).run(feed).values(), expected)
    saved = to_onnx(fw.load(model))
    assert_same(fw.compile(saved, backend="reference").run(feed).values(), expected)


THREE = {"classlabels_ints": [5, 3, 9]}
TWO = {"classlabels_strings": ["no", "yes"]}
KERNELS = [
    {"kernel_type": kind, "kernel_params": [0.4, 0.5, 3.0], "support_vectors": some(18)}
    for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")
]
PAIRS = THREE | {"coefficients": some(12), "rho": some(3), "vectors_per_class": [1, 3, 2]}
PAIR = TWO | {"coefficients": some(6), "rho": some(1), "vectors_per_class": [2, 4]}
CASES = [
    ("Scaler", [X], {"offset": some(3), "scale": some(3)}),
    ("Scaler", [X.astype(np.int64)], {"offset": [0.5], "scale": [3.0]}),
    ("Scaler", [X.astype(float) + 1e9], {"offset": [1e9], "scale": [1.0]}),
    ("Imputer", [HOLES], {"imputed_value_floats": some(3), "replaced_value_float": np.nan}),
    ("Imputer", [HOLES], {"imputed_value_floats": some(1)}),
    ("Imputer", [np.int64(X)], {"imputed_value_int64s": [7, 8, 9], "replaced_value_int64": -1}),
    ("Binarizer", [np.round(X)], {"threshold": 1.0}),
    *[("Normalizer", [np.round(X)], {"norm": norm}) for norm in ("MAX", "L1", "L2")],
    ("Normalizer", [np.int64([-4, -2])], {"norm": "MAX"}),
    ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 5]}),
    ("ArrayFeatureExtractor", [X, Fixed([[2], [0]])], {}),
    ("ArrayFeatureExtractor", [WORDS[0], np.int64([1, 1, 0])], {}),
    ("OneHotEncoder", [X * 2], {"cats_int64s": [1, -1, 0]}),
    ("OneHotEncoder", [WORDS[None]], {"cats_strings": ["oak", "ash"]}),
    ("CategoryMapper", [WORDS], {"cats_strings": ["oak", "ash"], "cats_int64s": [4, 2]}),
    ("CategoryMapper", [np.int64([2, 3])], {"cats_strings": ["oak", "ash"], "cats_int64s": [4, 2]}),
    ("LinearRegressor", [X], {"coefficients": some(3)}),
    ("LinearRegressor", [X], {"coefficients": some(6), "intercepts": some(2), "targets": 2}),
    *[
        ("LinearClassifier", [X], THREE | {"coefficients": some(9), "intercepts": some(3)} | how)
        for how in ({"post_transform": each} for each in TRANSFORMS)
    ],
    ("LinearClassifier", [np.int64(X * 3)], TWO | {"coefficients": some(3), "intercepts": [0.1]}),
    ("SVMRegressor", [X], {"coefficients": some(3), "rho": [0.3], "kernel_params": [0.0] * 3}),
    *[
        ("SVMRegressor", [X], {"coefficients": some(6), "rho": [0.1], "n_supports": 6} | more)
        for more in [*KERNELS, KERNELS[2] | {"one_class": 1}]
    ],
    *[("SVMClassifier", [X], PAIRS | kernel) for kernel in KERNELS],
    ("SVMClassifier", [X], PAIR | KERNELS[2]),
    ("SVMClassifier", [X], PAIR | KERNELS[2] | {"prob_a": [-2.0], "prob_b": [0.2]}),
    ("SVMClassifier", [X], PAIRS | KERNELS[0] | {"prob_a": some(3), "prob_b": some(3)}),
]


def test_an_unknown_category_can_be_an_error():
    model, feed = model_of("OneHotEncoder", WORDS, cats_strings=["ash", "oak", ""], zeros=0)
    with pytest.raises(fw.FusewrightError, match="'yew' is not among its categories"):
        fw.compile(model).run(feed)


@pytest.mark.parametrize(
    "labels", [{"classlabels_strings": ["b", "c", "a"]}, {"classlabels_int64s": [7, 1, 3]}]
)
def test_zip_map_gives_dicts(labels):
    model, feed = model_of("ZipMap", X, **labels)
    (got,), (expected,) = fw.compile(model).run(feed).values(), in_onnxruntime(model, feed)
    assert [list(row.items()) for row in got] == [list(row.items()) for row in expected]
    assert fw.verify(model, feed).ok
    (key, score), *_ = got[0].items()
    assert compare("y", [got[0] | {key: score + 1}], got[:1], 1e-4, 1e-4).problem


MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = [-np.inf, -1.0, -0.0, 0.0, 1.0, 1.0000001, np.inf]
CORNERS = np.float32(list(itertools.product([*EDGES, np.nan], repeat=3)))


def forest(seed, prefix, targets, weights=lambda rng: rng.normal(), depth=4):
    """Uneven trees with every mode, whose thresholds are among the values in CORNERS."""
    rng, nodes, leaves = np.random.default_rng(seed), [], []

    def grow(tree, level):
        row = [tree, len(nodes), "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(row)
        if level < depth and rng.random() < 0.8:
            test = [
                str(rng.choice(MODES)),
                int(rng.integers(3)),
                float(rng.choice([*EDGES, 1e-45])),
            ]
            row[2:] = [*test, grow(tree, level + 1), grow(tree, level + 1), int(rng.integers(2))]
        else:
            leaves.extend([tree, row[1], target, float(weights(rng))] for target in targets)
        return row[1]

    for tree in range(5):
        grow(tree, 0)
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    keys = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    keys += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*leaves, strict=True)]
    return dict(zip(keys, columns, strict=True))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(aggregate, seed):
    attrs = forest(seed, "target", [0, 1, 2]) | {"n_targets": 3, "base_values": some(3)}
    model = model_of("TreeEnsembleRegressor", CORNERS, aggregate_function=aggregate, **attrs)
    agrees(*model, precision="fp16" if seed else "fp32")


@pytest.mark.parametrize(
    ("targets", "weights", "attrs"),
    [
        *[([0, 1, 2], np.random.Generator.normal, {"post_transform": t}) for t in TRANSFORMS],
        ([0, 1, 2], lambda rng: rng.random() / 5, {"post_transform": "PROBIT"}),
        ([0], lambda rng: rng.random() / 5, {}),
        ([0], np.random.Generator.normal, {}),
        ([0], np.random.Generator.normal, {"post_transform": "LOGISTIC", "base_values": [0.3]}),
    ],
)
def test_tree_classifier(targets, weights, attrs):
    labels = {"classlabels_strings": ["c", "a", "b"][: max(len(targets), 2)]}
    trees = forest(2, "class", targets, weights)
    agrees(*model_of("TreeEnsembleClassifier", CORNERS, **trees, **labels, **attrs))


STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "n_targets": 1,
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


CASES += [
    ("TreeEnsembleRegressor", [X], STUMP),
    (
        "TreeEnsembleClassifier",
        [X],
        forest(0, "class", [0, 1, 2]) | {"classlabels_int64s": [5, 3, 9]},
    ),
]


def models():
    return [model_of(op, *operands, **attrs) for op, operands, attrs in CASES]


@pytest.mark.parametrize(("model", "feed"), models(), ids=[case[0] for case in CASES])
def test_op(model, feed):
    agrees(model, feed)


def test_float64_thresholds_are_not_rounded():
    exact = numpy_helper.from_array(np.array([1 + 1e-12, 0, 0]))
    attrs = STUMP | {"nodes_values": None, "nodes_values_as_tensor": exact}
    model, feed = model_of("TreeEnsembleRegressor", np.array([[1 + 1e-12], [1 + 2e-12]]), **attrs)
    assert fw.compile(model).run(feed)["y0"].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "never in a circle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "must lead to nodes"),
        ({"nodes_featureids": [3, 0, 0]}, "number of features"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative feature"),
        ({"target_ids": [0, 1]}, "must name targets"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "no mode"),
    ],
)
def test_a_broken_tree_is_refused(change, words):
    with pytest.raises(fw.FusewrightError, match=words):
        fw.load(model_of("TreeEnsembleRegressor", X, **STUMP | change)[0])


@pytest.mark.parametrize("missing", [0, 1])
def test_tree_ensemble_with_sets(missing):
    def tensor(*values, dtype=np.float32):
        return numpy_helper.from_array(np.array(values, dtype))

    attrs = {
        "n_targets": 2,
        "tree_roots": [0],
        "nodes_modes": tensor(6, 1, 6, dtype=np.uint8),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": tensor(0, 1, 0),
        "nodes_truenodeids": [1, 0, 2],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "nodes_missing_value_tracks_true": [missing] * 3,
        "membership_values": tensor(1, -1, 3, np.nan, -1, np.nan),
        "leaf_targetids": [0, 1, 0, 1],
        "leaf_weights": tensor(1, 2, 3, 4),
    }
    agrees(*model_of("TreeEnsemble", np.round(CORNERS), version=5, **attrs))
