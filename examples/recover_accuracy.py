"""Win back what rounding a model's weights to few bits has cost, by fine-tuning.

    apt install dataset-fashion-mnist
    python examples/recover_accuracy.py

It first trains a small MobileNet, which suffers more from rounding than a ResNet does.
"""

import argparse
from pathlib import Path

from fashion_mnist import BATCH, DATA, Network, accuracy, read, train
from rich.progress import track

import fusewright as fw


def mobilenet():
    net = Network()
    x = net.b.Relu(net.conv_bn("stem", net.input, 32, stride=2))
    for number, stride in enumerate((1, 1, 2, 1, 1, 1, 1, 1)):
        x = net.b.Relu(net.conv_bn(f"depthwise{number}", x, 32, stride=stride, group=32))
        x = net.b.Relu(net.conv_bn(f"pointwise{number}", x, 32, taps=1))
    return net.classify(x)


def step_by_step(model, samples, labels, bits):
    """Round each weight to its nearest level, and train on the labels."""
    folded = fw.optimize(model, passes=["fold_batch_norm"])
    rounded = fw.quant.insert_qdq(folded, data=samples[:32], weight_bits=bits)
    optimizer = fw.train.AdamW(lambda step: 5e-4 * (1 - step / len(samples)), weight_decay=0)
    trainer = fw.train.Trainer(rounded, loss="cross_entropy", optimizer=optimizer)
    for number, sample in enumerate(track(samples, "Fine-tuning")):
        trainer.step(sample, labels[number * BATCH :][:BATCH])
    return rounded, trainer.export()


def in_one_call(model, samples, bits):
    """`fw.quantize` rounds with more care, and needs no labels: it learns from the float model."""
    return (
        fw.quantize(model, samples[:32], weight_bits=bits, quiet=True),
        fw.quantize(model, samples[:256], weight_bits=bits, finetune=True),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--epochs", type=int, default=3, help="of training in float")
    given = parser.parse_args()
    (images, labels), test = read(given.data, "train"), read(given.data, "t10k")
    model = train(mobilenet(), images, labels, given.epochs)
    samples = [{"x": images[start : start + BATCH]} for start in range(0, len(images), BATCH)]
    results = {
        "4 bits, insert_qdq and Trainer": step_by_step(model, samples, labels, bits=4),
        "3 bits, quantize(finetune=True)": in_one_call(model, samples, bits=3),
    }
    print(f"Test accuracy in float32: {(full := accuracy(model, *test)):.2%}")
    for title, graphs in results.items():
        before, after = (accuracy(graph, *test) for graph in graphs)
        share = f", {(after - before) / (full - before):.0%} won back" if full > before else ""
        print(f"{title}: {before:.2%} when rounded, {after:.2%} when fine-tuned{share}")


if __name__ == "__main__":
    main()
