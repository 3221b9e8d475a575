"""`Trainer`: runs the compiled step, and keeps what it hands on."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.backends import find_backend
from fusewright.backends.protocol import Backend
from fusewright.engine.compiler import compile_graph
from fusewright.engine.engine import Engine
from fusewright.engine.options import Options
from fusewright.errors import InputError
from fusewright.ir.graph import Graph
from fusewright.ir.op import Array
from fusewright.runtime.threads import thread_count
from fusewright.train.checkpoint import Counters, read_checkpoint, write_checkpoint
from fusewright.train.forward import for_inference
from fusewright.train.losses import Loss
from fusewright.train.optimizers import SGD, Optimizer
from fusewright.train.precision import MixedPrecision
from fusewright.train.step import TrainingStep, build_step
from fusewright.train.weights import TrainableModel

_DEFAULT_OPTIMIZER = SGD(lr=0.01)
_BFLOAT = ("bf16", "bfloat16")
"""Only the operands of layers are rounded. They keep float32's range, so nothing is scaled."""


def _mixed_precision(amp: object) -> MixedPrecision | None:
    if amp is None or amp is False or isinstance(amp, MixedPrecision):
        return amp or None
    if amp in _BFLOAT:
        return None
    if amp is True or (isinstance(amp, str) and amp in ("fp16", "float16")):
        return MixedPrecision()
    raise InputError(
        f'amp= takes None, "bf16", "fp16" or a fusewright.train.MixedPrecision, not {amp!r}.'
    )


def _on_host(arrays: Mapping[str, Any]) -> dict[str, Array]:
    return {name: np.asarray(array) for name, array in arrays.items()}


class Trainer:
    """Fine-tunes `model`, a Graph or whatever `load` takes. The model itself is not changed.

    `loss` is "cross_entropy" or "mse" on the first output, or the name of a scalar output.
    With `optimizer=None`, a step only gives the loss and updates the running statistics.
    `frozen` has names or patterns such as "layer1.*". `trainable` freezes all but what it matches,
    and takes the names of nodes too. With `batch_statistics`, every BatchNorm uses the batch's
    statistics, and not just those that the model has in training mode.
    On `backend="gpu"` the parameters and the optimizer's state stay on the device.
    """

    def __init__(
        self,
        model: Any,
        *,
        loss: str | None = None,
        optimizer: Optimizer | None = _DEFAULT_OPTIMIZER,
        amp: str | bool | MixedPrecision | None = None,
        frozen: Iterable[str] = (),
        trainable: Iterable[str] | None = None,
        batch_statistics: bool = False,
        skip: Iterable[str] = (),
        threads: int | None = None,
        backend: str | Backend = "cpu",
    ) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(
                f"optimizer= takes a fusewright.train.SGD or AdamW, not {optimizer!r}."
            )
        self._optimizer = replace(optimizer) if optimizer is _DEFAULT_OPTIMIZER else optimizer
        self._amp, self._threads = _mixed_precision(amp), thread_count(threads)
        self._precision = "bf16" if amp in _BFLOAT else "fp32"
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self._backend = find_backend(backend)
        self._weights = TrainableModel(model, frozen, batch_statistics, trainable)
        self._loss = Loss.of(self._weights.graph, loss)
        self._compiled: dict[str, tuple[TrainingStep, Engine]] = {}
        self._lock = threading.Lock()
        self._step, self._engine = self._compile(self._loss)
        counters = Counters(loss_scale=self._amp.loss_scale if self._amp else 1)
        self._now = self._resident(self._step.initial), counters
        """The state and counters, replaced as one so that an interrupted step leaves no trace."""

    def _compile(self, loss: Loss) -> tuple[TrainingStep, Engine]:
        if loss.kind not in self._compiled:
            step = build_step(self._weights, loss, self._optimizer, bool(self._amp), self._skip)
            options = Options.of(
                threads=self._threads,
                skip=self._skip,
                backend=self._backend,
                precision=self._precision,
            )
            self._compiled[loss.kind] = step, compile_graph(step.graph, options)
        return self._compiled[loss.kind]

    def _resident(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """As the back end keeps them between steps."""
        return {name: self._engine._residence.take_in(x) for name, x in arrays.items()}

    @property
    def graph(self) -> Graph:
        """The step as it is executed."""
        return self._engine.graph

    @property
    def parameters(self) -> dict[str, Array]:
        """A copy of each tensor that the optimizer trains, by name."""
        return {name: np.array(self._now[0][name]) for name in self._step.parameters}

    @property
    def steps(self) -> int:
        """How many steps have been taken, counting those that were skipped."""
        return self._now[1].steps

    @property
    def skipped_steps(self) -> int:
        return self._now[1].skipped

    @property
    def loss_scale(self) -> float:
        return self._now[1].loss_scale

    def step(self, inputs: Mapping[str, Any], labels: Any = None) -> float:
        """Train on one batch, and return its loss before the update."""
        self._check_names(inputs)
        loss, labels = self._loss.admit(labels)
        with self._lock:
            step, self._engine = self._compile(loss)
            (arrays, counters), roles = self._now, step.roles
            updates = counters.steps - counters.skipped
            given: dict[str, Any] = self._optimizer.scalars(updates) if self._optimizer else {}
            given |= {"loss_scale": counters.loss_scale} if self._amp and self._optimizer else {}
            given |= {} if labels is None else {"labels": labels}
            results = self._engine.run({**inputs, **arrays, **{roles[r]: given[r] for r in given}})
            value = float(np.asarray(results.pop(roles["loss"])))
            finite = bool(np.asarray(results.pop(roles["finite"], True)))
            if self._amp:
                scale, streak = self._amp.after(counters.loss_scale, counters.streak, finite)
                counters = Counters(counters.steps, counters.skipped + (not finite), scale, streak)
            elif not math.isfinite(value):
                raise InputError(
                    f"The loss is {value} at step {counters.steps + 1}, so nothing was updated. "
                    "Check that the batch is finite and not empty, or lower the learning rate."
                )
            counters = replace(counters, steps=counters.steps + 1)
            self._now = arrays | results if finite else arrays, counters
        return value

    def _check_names(self, inputs: object) -> None:
        graph = self._weights.graph
        names = [value.name for value in graph.inputs]
        given = list(inputs) if isinstance(inputs, Mapping) else None
        if given is None or {*given, *graph.defaults} != set(names):
            got = f"a {type(inputs).__name__}" if given is None else given
            raise InputError(f"step() takes a dict with the keys {names}, not {got}.")

    def export(self) -> Graph:
        """The model for inference, with its own parameter names and layouts."""
        return for_inference(self._weights, _on_host(self._now[0]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint. The file is replaced at once, or not at all."""
        arrays, counters = self._now
        write_checkpoint(path, _on_host(arrays), counters)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint of a trainer with the same model and options."""
        with self._lock:
            arrays, counters = read_checkpoint(path, self._now[0])
            self._now = self._resident(arrays), counters
