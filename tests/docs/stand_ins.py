"""The small models and data that stand for those which the docs' examples name."""

from pathlib import Path

import numpy as np
from PIL import Image

import fusewright as fw
from fusewright.extend import Builder
from tests.formats.paddle import handmade
from tests.generate.support import write_folder
from tests.quant.support import conv, linear, mlp, weights

CLASSES, SIDE, SAMPLES = 10, 16, 16


def classifier():
    b = Builder()
    x = b.input("x", np.float32, ["n", 3, "h", "w"])
    y = b.ReduceMax(b.Relu(conv(b, "stem", x, weights(b, "stem.w", 16, 3, 3, 3))), axes=(2, 3))
    logits = linear(b, "head", b.Reshape(y, shape=(x.shape[0], 16)), CLASSES)
    return b.finish({"logits": logits})


def make():
    """Write the files into the current folder. Returns the names that examples may use."""
    rng = np.random.default_rng(0)
    for name, graph in {"model": classifier(), "resnet": classifier(), "encoder": mlp()}.items():
        fw.save(graph, f"{name}.onnx")
    write_folder(Path("decoder"))
    relu = [("relu", {"X": "x"}, {"Out": "y"}, {})]
    for folder in map(Path, (".", "ppocr_v3_det")):
        folder.mkdir(exist_ok=True)
        handmade.write(folder, handmade.program({"x": (-1, 3, -1, -1)}, {}, relu, ["y"]), b"")

    colours = rng.uniform(0, 1, (SAMPLES, 1, 3, 1, 1))
    batches = np.float32(colours * rng.uniform(0.5, 1, (SAMPLES, 1, 3, SIDE, SIDE)))
    Path("photos").mkdir()
    for number, (pixels,) in enumerate(batches):
        Image.fromarray(np.uint8(pixels.transpose(1, 2, 0) * 255)).save(f"photos/{number}.jpg")
    x, reference = batches[0], fw.compile("model.onnx", backend="reference")
    np.save("image.npy", x)
    np.savez("inputs.npz", x=x)
    np.savez("outputs.npz", **reference.run({"x": x}))
    return {
        "fw": fw,
        "np": np,
        "model": fw.load("model.onnx"),
        **dict.fromkeys(["x", "array", "image"], x),
        "batch": batches[:, 0],
        "labels": reference.run({"x": batches[:, 0]})["logits"].argmax(1),
        "batches": list(batches),
        "samples": [{"x": batch} for batch in batches],
        "b": Builder(),
        "scale": np.float32([0.1]),
        "zero_point": np.int32([0]),
        "dtype": np.int32(1),
    }
