"""Train a small ResNet on Fashion-MNIST from random weights, and save it as ONNX.

    apt install dataset-fashion-mnist
    python examples/fashion_mnist.py

The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf, of Zalando Research.
"""

import argparse
import gzip
import sys
import time
from pathlib import Path

import numpy as np
from rich.progress import Progress

import fusewright as fw
from fusewright.extend import Builder

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH, PEAK_RATE = 64, 0.1


def read(folder, part):
    """The images of "train" or "t10k", with a mean of about 0, and their classes."""
    files = (folder / f"{part}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1"))
    try:
        pixels, labels = (np.frombuffer(gzip.decompress(f.read_bytes()), np.uint8) for f in files)
    except OSError as error:
        sys.exit(f"{error}. Install dataset-fashion-mnist, or name its folder with --data.")
    return (pixels[16:].reshape(-1, 1, 28, 28).astype(np.float32) - 73) / 90, labels[8:]


class Network:
    """Any ONNX or Paddle file would do for training. These models are built in place."""

    def __init__(self):
        self.b, self.random = Builder(), np.random.default_rng(0)
        self.input = self.b.input("x", np.float32, ["n", 1, 28, 28])

    def constant(self, name, values):
        return self.b.constant(values, np.float32, name)

    def conv_bn(self, name, x, filters, taps=3, stride=1, group=1):
        b, shape = self.b, (filters, x.shape[1] // group, taps, taps)
        b.names = (name,)
        w = self.constant(f"{name}.w", self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape))
        y = b.Conv(x, w, group=group, strides=[stride] * 2, dilations=[1, 1], pads=[taps // 2] * 4)
        starts = {"gamma": 1, "beta": 0, "mean": 0, "var": 1}.items()
        vectors = (self.constant(f"{name}.{key}", [start] * filters) for key, start in starts)
        return b.BatchNormalization(y, *vectors, epsilon=1e-5)

    def classify(self, x):
        b = self.b
        b.names = ("head",)
        features = b.Reshape(b.ReduceMean(x, axes=[2, 3]), shape=x.shape[:2])
        w = self.constant("head.w", self.random.normal(0, 0.1, (x.shape[1], 10)))
        bias = self.constant("head.bias", np.zeros(10))
        return b.finish({"logits": b.Add(b.MatMul(features, w), bias)})


def resnet():
    net = Network()
    x = net.b.Relu(net.conv_bn("stem", net.input, 16))
    for name, width, stride in (("unit1", 16, 1), ("unit2", 32, 2), ("unit3", 64, 2)):
        y = net.b.Relu(net.conv_bn(f"{name}.a", x, width, stride=stride))
        y = net.conv_bn(f"{name}.b", y, width)
        shortcut = x if stride == 1 else net.conv_bn(f"{name}.shortcut", x, width, 1, stride)
        x = net.b.Relu(net.b.Add(y, shortcut))
    return net.classify(x)


def accuracy(model, images, labels):
    engine = fw.compile(model)
    parts = np.array_split(images, len(images) // 100 + 1)
    classes = np.concatenate([engine.run({"x": part})["logits"].argmax(1) for part in parts])
    return (classes == labels).mean()


def train(model, images, labels, epochs):
    batches = len(images) // BATCH
    steps = epochs * batches

    def rate(step):
        return np.interp(step, [0, steps / 5, steps], [0, PEAK_RATE, 0])

    optimizer = fw.train.SGD(lr=rate, momentum=0.9, weight_decay=5e-4)
    trainer = fw.train.Trainer(
        model, loss="cross_entropy", optimizer=optimizer, batch_statistics=True
    )
    random = np.random.default_rng(1)
    with Progress() as bar:
        task = bar.add_task("Training", total=steps)
        for epoch in range(1, epochs + 1):
            order, losses = random.permutation(len(images))[: batches * BATCH], []
            for rows in np.split(order, batches):
                losses.append(trainer.step({"x": images[rows]}, labels[rows]))
                text = f"Epoch {epoch} of {epochs}, loss {np.mean(losses[-50:]):.3f}"
                bar.update(task, advance=1, description=text)
    return trainer.export()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", default="fashion.onnx")
    given, began = parser.parse_args(), time.perf_counter()
    model = train(resnet(), *read(given.data, "train"), given.epochs)
    fw.save(model, given.output)
    right = accuracy(model, *read(given.data, "t10k"))
    print(f"Test accuracy {right:.2%} after {time.perf_counter() - began:.0f} s.")
    print(f"Wrote {given.output}.")


if __name__ == "__main__":
    main()
