"""The reference network for the residual-unit fusion, as an ONNX model and in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import fusewright as fw

EPSILON, MOMENTUM = 1e-5, 0.9


@dataclass
class ResidualNetwork:
    """A conv-BN-ReLU, two units of three conv-BN layers, a conv-BN-ReLU, and the mean as loss."""

    projected: bool = False
    """Whether each shortcut has a conv-BN of its own."""
    size: int = 64
    channels: int = 16
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        random, c = np.random.default_rng(0), self.channels

        def draw(name: str, x: None) -> None:
            values = {
                "w": random.normal(0, (2 / (9 * c)) ** 0.5, (c, c, 3, 3)),
                "gamma": random.uniform(0.5, 1.5, c),
                "beta": random.normal(0, 0.2, c),
                "mean": np.zeros(c),
                "var": np.ones(c),
            }
            self.weights |= {f"{name}.{k}": v.astype(np.float32) for k, v in values.items()}

        self.forward(None, draw, lambda x: None, lambda x, y: None)

    def forward(self, x: Any, layer: Any, relu: Any, add: Any) -> Any:
        x = relu(layer("stem", x))
        for unit in ("unit1", "unit2"):
            y = layer(f"{unit}.c", relu(layer(f"{unit}.b", relu(layer(f"{unit}.a", x)))))
            x = relu(add(y, layer(f"{unit}.shortcut", x) if self.projected else x))
        return relu(layer("head", x))

    def batch(self, step: int, images: int = 8) -> np.ndarray:
        """Channels-last images, uniform in [step, step + 1)."""
        shape = (images, self.size, self.size, self.channels)
        return np.random.default_rng(step).uniform(step, step + 1, shape).astype(np.float32)

    def onnx(self, *, channels_last: bool = True, training_mode: bool = True) -> onnx.ModelProto:
        """With channels last, each layer stands between two transposes, as ONNX requires."""
        nodes: list[onnx.NodeProto] = []

        def op(kind: str, *inputs: str, outputs: int = 1, **attrs: Any) -> str:
            names = [f"{kind}{len(nodes)}_{i}" for i in range(outputs)]
            nodes.append(helper.make_node(kind, inputs, names, **attrs))
            return names[0]

        def layer(name: str, x: str) -> str:
            x = op("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
            y = op(
                "BatchNormalization",
                op("Conv", x, f"{name}.w", pads=[1] * 4),
                *(f"{name}.{part}" for part in ("gamma", "beta", "mean", "var")),
                outputs=3 if training_mode else 1,
                epsilon=EPSILON,
                momentum=MOMENTUM,
                training_mode=int(training_mode),
            )
            return op("Transpose", y, perm=[0, 2, 3, 1]) if channels_last else y

        y = self.forward("x", layer, lambda x: op("Relu", x), lambda x, y: op("Add", x, y))
        nodes.append(helper.make_node("ReduceMean", [y], ["loss"], keepdims=0))
        pixels = [self.size, self.size]
        shape = ["n", *pixels, self.channels] if channels_last else ["n", self.channels, *pixels]
        graph = helper.make_graph(
            nodes,
            "resunit",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info("loss", TensorProto.FLOAT, [])],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


class TorchTrainer:
    """The same network and plain SGD in PyTorch."""

    def __init__(
        self, network: ResidualNetwork, lr: float, dtype: str, channels_last: bool = False
    ):
        import torch

        self.network, self.dtype = network, getattr(torch, dtype)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.tensors = {}
        for name, array in network.weights.items():
            tensor = torch.tensor(array, dtype=self.dtype)
            tensor = tensor.contiguous(memory_format=self.layout) if array.ndim == 4 else tensor
            self.tensors[name] = tensor.requires_grad_(not name.endswith((".mean", ".var")))
        self.optimizer = torch.optim.SGD([t for t in self.tensors.values() if t.requires_grad], lr)

    def prepare(self, images: np.ndarray) -> Any:
        import torch

        tensor = torch.tensor(images, dtype=self.dtype).permute(0, 3, 1, 2)
        return tensor.contiguous(memory_format=self.layout)

    def step(self, x: Any) -> float:
        from torch.nn import functional

        def layer(name: str, x: Any) -> Any:
            w, *vectors = (
                self.tensors[f"{name}.{k}"] for k in ("w", "mean", "var", "gamma", "beta")
            )
            y = functional.conv2d(x, w, padding=1)
            return functional.batch_norm(y, *vectors, True, 1 - MOMENTUM, EPSILON)

        self.optimizer.zero_grad()
        loss = self.network.forward(x, layer, functional.relu_, lambda x, y: x.add_(y)).mean()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def gradients(self) -> dict[str, np.ndarray]:
        return {name: t.grad.numpy() for name, t in self.tensors.items() if t.requires_grad}


class FusewrightTrainer:
    """The same interface. With a momentum this small, the velocity is the last gradient."""

    def __init__(self, network: ResidualNetwork, lr: float, skip: list[str]):
        optimizer = fw.train.SGD(lr, momentum=1e-20)
        self.trainer = fw.train.Trainer(network.onnx(), optimizer=optimizer, skip=skip)
        self.step = self.trainer.step

    def prepare(self, images: np.ndarray) -> Any:
        return {"x": images}

    def gradients(self) -> dict[str, np.ndarray]:
        return {name: self.trainer._now[0][f"{name}@velocity"] for name in self.trainer.parameters}


def relative(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
