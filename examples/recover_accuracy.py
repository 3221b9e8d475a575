"""Win back what rounding a model's weights to 4 bits has cost, by fine-tuning.

python examples/fashion_mnist.py
python examples/recover_accuracy.py
"""

import argparse
from pathlib import Path

from fashion_mnist import BATCH, DATA, accuracy, read

import fusewright as fw


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="fashion.onnx")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--images", type=int, default=16384, help="how many to fine-tune on")
    parser.add_argument("--labels", action="store_true", help="rather than distilling")
    given = parser.parse_args()
    images, labels = (array[: given.images] for array in read(given.data, "train"))
    samples = [{"x": images[start : start + BATCH]} for start in range(0, len(images), BATCH)]

    rounded = fw.quantize(given.model, samples, weight_bits=given.bits, quiet=True)
    tuned = fw.quantize(
        given.model,
        samples,
        weight_bits=given.bits,
        finetune=True,
        labels=labels if given.labels else None,
    )

    test = read(given.data, "t10k")
    full, before, after = (accuracy(model, *test) for model in (given.model, rounded, tuned))
    print(f"Test accuracy: float32 {full:.2%}, quantized {before:.2%}, fine-tuned {after:.2%}.")
    if full > before:
        print(f"Fine-tuning won back {(after - before) / (full - before):.0%} of the loss.")


if __name__ == "__main__":
    main()
