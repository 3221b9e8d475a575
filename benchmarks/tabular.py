"""The command that times default exports of scikit-learn and LightGBM beside ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import typer

import fusewright as fw
from benchmarks import command, report
from benchmarks.measurements import OURS, Row
from fusewright.errors import UnsupportedError
from fusewright.measure.timing import race
from fusewright.runtime.threads import thread_count

PEER = "onnxruntime"
TOLERANCE = 1e-4


def exports(rows: int) -> Iterator[tuple[str, bytes, Any]]:
    """Each model's name, file and input. They are fitted to scikit-learn's handwritten digits."""
    try:
        import lightgbm
        import onnxmltools
        import skl2onnx
        from onnxmltools.convert.common.data_types import FloatTensorType
        from sklearn import datasets, ensemble, linear_model, pipeline, preprocessing, svm
    except ImportError:
        raise UnsupportedError("This needs: pip install skl2onnx lightgbm onnxmltools") from None
    digits, labels = datasets.load_digits(return_X_y=True)
    digits = digits.astype(np.float32)
    x = np.resize(digits, (rows, digits.shape[1]))
    scaled = (preprocessing.StandardScaler(), linear_model.LogisticRegression())
    for name, estimator in (
        ("forest", ensemble.RandomForestClassifier(max_depth=8, random_state=0)),
        ("boosting", ensemble.GradientBoostingRegressor(random_state=0)),
        ("svm", svm.SVC()),
        ("logistic", pipeline.make_pipeline(*scaled)),
    ):
        yield name, skl2onnx.to_onnx(estimator.fit(digits, labels), x[:1]).SerializeToString(), x
    fitted = lightgbm.LGBMClassifier(n_estimators=50, verbose=-1).fit(digits, labels)
    inputs = [("X", FloatTensorType([None, x.shape[1]]))]
    yield "lightgbm", onnxmltools.convert_lightgbm(fitted, None, inputs).SerializeToString(), x


def error(got: Any, expected: Any) -> float:
    if isinstance(expected, list):
        got, expected = (np.array([[*row.values()] for row in each]) for each in (got, expected))
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def measure(name: str, model: bytes, inputs: dict[str, Any], threads: int, seconds: float) -> Row:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    runs = {
        OURS: partial(fw.compile(model, threads=threads).run, inputs),
        PEER: partial(onnxruntime.InferenceSession(model, options).run, None, inputs),
    }
    with command.progress(f"Timing {name}") as announce:
        times = {side: 1e3 * each.p50 for side, each in race(runs, seconds, announce).items()}
    return {
        "model": name,
        **{f"{side} ms": each for side, each in times.items()},
        "speed-up": times[PEER] / times[OURS],
        "error": max(map(error, runs[OURS]().values(), runs[PEER]())),
    }


def main(rows: int = 1000, threads: command.Threads = 2, seconds: command.Seconds = 3.0) -> None:
    """Time trees, an SVM and a linear model. Exits with 1 if the outputs differ."""
    count = thread_count(threads)
    print(report.machine(count, peers=[PEER]) + "\n")
    table = [
        measure(name, model, {"X": x}, count, seconds) for name, model, x in list(exports(rows))
    ]
    print(report.markdown(f"Latency for {rows} rows", table))
    if not all(row["error"] <= TOLERANCE for row in table):
        raise typer.Exit(1)


app = command.app_of(main)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.tabular")
