"""A training step on the residual reference network, against PyTorch's.

Run it with `python -m benchmarks.training`. It needs torch, and exits with 1 on a missed target.
"""

from __future__ import annotations

import argparse
from functools import partial

import torch

import fusewright as fw
from benchmarks.report import machine, markdown
from benchmarks.resunit import FusewrightTrainer, ResidualNetwork, TorchTrainer, relative
from fusewright.measure.timing import race

RATE, LEAD = 0.001, 1.3
VARIANTS = {"fused": {}, "unfused": {"skip": ["resunit"]}}
VARIANTS |= {"fused, float16": {"amp": "fp16"}, "fused, bfloat16": {"amp": "bf16"}}


def milliseconds(network: ResidualNetwork, threads: int, seconds: float) -> dict[str, float]:
    x, model, calls = network.batch(0), network.onnx(), {}
    for name, options in VARIANTS.items():
        trainer = fw.train.Trainer(model, optimizer=fw.train.SGD(RATE), threads=threads, **options)
        calls[name] = partial(trainer.step, {"x": x})
    for name, channels_last in (("PyTorch", False), ("PyTorch, channels last", True)):
        peer = TorchTrainer(network, RATE, "float32", channels_last)
        calls[name] = partial(peer.step, peer.prepare(x))
    return {name: 1e3 * times.p50 for name, times in race(calls, seconds).items()}


def worst_gradients(network: ResidualNetwork) -> list[float]:
    """Of the fused step, the unfused one, and PyTorch's in float32."""
    exact, single = (TorchTrainer(network, RATE, dtype) for dtype in ("float64", "float32"))
    ours = [FusewrightTrainer(network, RATE, skip) for skip in ([], ["resunit"])]
    for trainer in (exact, single, *ours):
        trainer.step(trainer.prepare(network.batch(0)))
    expected, found = exact.gradients(), (trainer.gradients() for trainer in (*ours, single))
    return [max(relative(got[name], expected[name]) for name in expected) for got in found]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="for each engine and network")
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    networks = {"identity": ResidualNetwork(False), "projected": ResidualNetwork(True)}
    print(machine(given.threads, peers=["torch"]) + "\n")
    rows, met = [], True
    for name, network in networks.items():
        times = milliseconds(network, given.threads, given.seconds)
        lead = min(ms for key, ms in times.items() if key not in VARIANTS) / times["fused"]
        met &= lead >= LEAD and times["fused"] < times["unfused"]
        rows.append({"shortcuts": name, **times, "speed-up": lead})
    print(markdown("Milliseconds a step, at batch 8", rows))
    columns = ["fused error", "unfused error", "PyTorch's float32 error"]
    errors = [
        {"shortcuts": name, **dict(zip(columns, worst_gradients(network), strict=True))}
        for name, network in networks.items()
    ]
    print(markdown("The worst gradient, by relative norm against PyTorch in float64", errors))
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
