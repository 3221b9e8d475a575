"""What becomes of the arguments that a converter does not take.

Each has either no bearing on the results, or one value at which it has none. Any other value is
refused. The names are those that `pir` and `legacy_names` give.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fusewright.formats.paddle.converters.registry import CONVERTERS
from fusewright.formats.paddle.program import Operation

_INERT_EVERYWHERE = """
    chunk_id event_to_record events_to_wait execution_stream force_record_event op_callstack
    op_dist_attr op_role origin_id persistable scheduling_priority stop_gradient struct_name
    sym_shape_str trainable with_quant_attr

    dst_place_type exhaustive_search force_cpu place place_type use_addto use_cudnn
    workspace_size_mb

    force_fp32_output mkldnn_data_type onednn_data_type scale_in scale_in_eltwise scale_out
    scale_weights scale_x scale_y use_mkldnn use_onednn use_quantizer x_data_format y_data_format
    fuse_alpha fuse_beta

    dropout_prob dropout_state_in fix_seed in_accum in_state is_test iter momentum moving_rate seed
    window_size
"""
"""In turn: notes and scheduling; where and how a kernel runs; oneDNN's settings, with the
parameters of fused activations that `_NEUTRAL` refuses; and training, which a predictor is never
in."""

_INERT = {
    # These repeat what the operands, or the other attributes, already say.
    "array_read": "x_w",
    "assign_out assign_value full": "output",
    "cast": "in_dtype",
    "repeat_interleave": "output_size",
    "rnn": "hidden_size input_size",
    "set_value": "dtype",
    "slice strided_slice": "infer_flags",
    # These say how much to compute at once, or which of the results to leave out.
    "deformable_conv": "im2col_step",
    "unique": "return_counts return_index return_inverse",
    # These allow an order, and ours is one of those allowed.
    "argsort": "stable",
    "topk": "sorted",
    # These say how a table is stored and trained.
    "embedding lookup_table": """
        entry entry_config epmap grad_inplace height_sections is_distributed is_sparse
        remote_prefetch slot sparse table_class table_names trainer_id
    """,
    # These ops leave the results alone.
    "assert": "cond data summarize",
    "print": """
        first_n is_forward message print_phase print_tensor_layout print_tensor_lod
        print_tensor_name print_tensor_shape print_tensor_type summarize
    """,
    "shadow_output": "name x",
    # Paddle 3.3 declares these, and its kernels do not read them.
    "all any frobenius_norm max mean min prod sum": "in_dtype out_dtype",
    "dequantize_linear quantize_linear": "qmin zero_point",
    "hardswish": "offset scale threshold",
    "matmul": "head_number",
    "one_hot": "allow_out_of_range",
    "p_norm": "epsilon",
    "relu6": "threshold",
    "sequence_softmax softmax transpose": "data_format",
    "swish": "beta",
    # It counts boxes that are given per class, which the converter refuses.
    "multiclass_nms3": "rois_num",
    # Only learned padding reads it, which the converter refuses.
    "sequence_conv": "padding_data",
}

_NEUTRAL: dict[str, Any] = {
    "fuse_activation": "",
    "fuse_brelu": False,
    "fuse_relu": False,
    "fuse_relu_before_depthwise_conv": False,
    "fuse_residual_connection": False,
    "fuse_with_relu": False,
    "fused_output_scale": 1,
    "fused_reshape2_shape": (),
    **{f"fused_{how}_{what}": () for how in ("reshape", "transpose") for what in ("x", "y", "out")},
    "is_scalar_condition": True,
    "padding_weights": False,
    "residual_data": None,
    "unpooling_type": "max",
}
"""The value at which each changes nothing. Most hold what Paddle's optimizer has fused in."""

_EVERYWHERE = frozenset(_INERT_EVERYWHERE.split())
_BY_KIND = frozenset(
    (kind, name)
    for kinds, names in _INERT.items()
    for kind in kinds.split()
    for name in names.split()
)


def is_known(kind: str, name: str) -> bool:
    """Whether an op's argument is honoured, has no bearing, or is refused where it has one."""
    inert = name in _EVERYWHERE or (kind, name) in _BY_KIND
    return inert or name in _NEUTRAL or name in CONVERTERS[kind].takes


def refused(op: Operation, *, annotated: bool) -> Iterator[str]:
    """The arguments of `op` that would, or might, make its results differ from Paddle's.

    In an `annotated` program, a name that Paddle does not define is a tool's note, which Paddle
    passes over too. Elsewhere it comes from a later Paddle, and is let through only if it is off.
    """
    for name, value in op.keywords.items():
        if name in _NEUTRAL:
            if value != _NEUTRAL[name]:
                yield name
        elif value and not annotated and not is_known(op.kind, name):
            yield name
