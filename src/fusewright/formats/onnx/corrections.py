"""Ops that `onnx.reference` gets wrong, in the form in which its evaluator takes them.

The evaluator finds each by the name of its class. Importing this module is slow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_roi_align


class RoiAlign(op_roi_align.RoiAlign):
    """Before opset 16 there is no shift by half a pixel, which is the default from then on."""

    def _run(self, *inputs: Any, **attrs: Any) -> Any:
        if self.run_params["opsets"][""] < 16:
            attrs["coordinate_transformation_mode"] = "output_half_pixel"
        run: Callable[..., Any] = super()._run
        return run(*inputs, **attrs)


CORRECTED: list[type[OpRun]] = [RoiAlign]
