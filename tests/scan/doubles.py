"""Passes and back ends that go wrong on purpose."""

import os
import signal
import threading

from fusewright.backends.reference import ReferenceBackend
from fusewright.extend import op, rewrite_pass, rule


@rule(op("Neg", op("Neg", "x")))
def cancel(b, x):
    return x


@rule(op("Relu", op("Neg", "x")))
def commute(b, x):
    """Right for nothing but zeros."""
    return b.Neg(b.Relu(x)) if x.size > 3 else None


@rule(op("Relu", "x"))
def stumble(b, x):
    return x.shape[99]


SOUND = rewrite_pass("sound", [cancel], written_for="Neg")
UNSOUND = rewrite_pass("unsound", [commute], written_for="Neg Relu")
RAISING = rewrite_pass("raising", [stumble], written_for="Relu")


class Altering(ReferenceBackend):
    """The reference, with `alter` applied to each output."""

    name = "altering"

    def __init__(self, alter):
        self.alter = alter

    def prepare(self, graph, **options):
        run = super().prepare(graph, **options)
        return lambda inputs: [self.alter(output) for output in run(inputs)]


class Dying(ReferenceBackend):
    """Takes its process down, or never answers, when it meets a MatMul."""

    name = "dying"

    def __init__(self, hang=False):
        self.hang = hang

    def prepare(self, graph, **options):
        if "MatMul" in graph.op_types():
            if self.hang:
                threading.Event().wait()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().prepare(graph, **options)
