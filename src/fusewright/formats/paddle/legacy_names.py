"""From the ops of a `.pdmodel` to PIR's: the names of ops, arguments and results.

An argument's name is that of its slot or attribute in snake case, with `Input` as `x`. A slot
`FooTensor` or `FooTensorList` overrides the attribute `foo`. The table holds what that misses.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from fusewright.formats.paddle.program import SYNONYMS, Operation, Variable

_TABLE = """
    addmm: addmm addend=Input
    affine_grid: affine_grid x=Theta
    arg_max: argmax
    arg_min: argmin
    argsort: argsort -> Out Indices
    atan2: atan2 x=X1 y=X2
    bicubic_interp bilinear_interp linear_interp nearest_interp trilinear_interp: interp_v1
    bicubic_interp_v2: bicubic_interp
    bilinear_interp_v2: bilinear_interp
    box_coder: box_coder -> OutputBox
    brelu: hardtanh
    cast: cast dtype=out_dtype
    conditional_block conditional_block_infer: conditional_block ->
    crf_decoding: crf_decoding -> ViterbiPath
    crop_tensor: crop
    deformable_conv_v1: deformable_conv
    distribute_fpn_proposals: = -> MultiFpnRois MultiLevelRoIsNum RestoreIndex
    dropout: dropout p=dropout_prob mode=dropout_implementation
    einsum: einsum x=Operands
    elementwise_add: add
    elementwise_div: divide
    elementwise_floordiv: floor_divide
    elementwise_fmax: fmax
    elementwise_fmin: fmin
    elementwise_max: maximum
    elementwise_min: minimum
    elementwise_mod: remainder
    elementwise_mul: multiply
    elementwise_sub: subtract
    expand: tile repeat_times=expand_times repeat_times=ExpandTimes repeat_times=expand_times_tensor
    expand_as_v2: expand_as
    expand_v2: expand shape=expand_shapes_tensor
    fake_channel_wise_quantize_abs_max: fake_channel_wise_quantize_abs_max -> Out OutScale
    fake_quantize_abs_max: fake_quantize_abs_max -> Out OutScale
    fake_quantize_moving_average_abs_max: fake_quantize_moving_average_abs_max -> Out OutScale
    fake_quantize_range_abs_max: fake_quantize_range_abs_max -> Out OutScale
    fill: legacy_fill
    fill_any: fill
    fill_any_like: full_like
    fill_constant: full_with_tensor
    fill_constant_batch_size_like: full_batch_size_like
    fill_zeros_like: full_like
    flatten flatten2: flatten_to_matrix
    flatten_contiguous_range: flatten
    generate_proposals: legacy_generate_proposals
    generate_proposals_v2: generate_proposals -> RpnRois RpnRoiProbs RpnRoisNum
    grid_sampler: grid_sample
    gru: gru -> BatchGate BatchResetHiddenPrev BatchHidden Hidden
    hard_shrink: hardshrink
    hard_sigmoid: hardsigmoid
    hard_swish: hardswish
    increment: increment value=step
    isfinite_v2: isfinite
    isinf_v2: isinf
    isnan_v2: isnan
    leaky_relu: leaky_relu negative_slope=alpha
    linear_interp_v2: linear_interp
    lod_array_length: array_length
    lookup_table: lookup_table x=Ids weight=W
    lookup_table_v2: embedding x=Ids weight=W
    lstm: lstm -> Hidden Cell
    matmul_v2: matmul transpose_x=trans_x transpose_y=trans_y
    matrix_nms: matrix_nms bboxes=BBoxes -> Out Index RoisNum
    max_pool2d_with_index max_pool3d_with_index: = -> Out Mask
    mean: mean_all
    mul: matmul_with_flatten
    multiclass_nms multiclass_nms2: multiclass_nms3 bboxes=BBoxes -> Out Index
    multiclass_nms3: multiclass_nms3 bboxes=BBoxes -> Out Index NmsRoisNum
    nearest_interp_v2: nearest_interp
    nms: nms x=Boxes threshold=iou_threshold -> KeepBoxesIdxs
    one_hot_v2: one_hot num_classes=depth num_classes=depth_tensor
    pad3d: pad3d pad_value=value
    pow: pow y=factor y=FactorTensor
    print: print x=In
    prior_box: prior_box -> Boxes Variances
    range: arange
    read_from_array: array_read array=X
    reduce_all: all
    reduce_amax reduce_max: max
    reduce_amin reduce_min: min
    reduce_any: any
    reduce_mean: mean
    reduce_prod: prod
    reduce_sum: sum dtype=out_dtype
    reshape2: reshape
    reverse: flip
    rnn: rnn -> Out DropoutState State
    roi_align roi_pool: = boxes=ROIs boxes_num=RoisNum
    scatter: scatter index=Ids
    sequence_mask: sequence_mask max_len=maxlen
    set_value: set_value values=ValueTensor
    size: numel
    squeeze squeeze2: squeeze axis=axes
    sum: add_n
    tensor_array_to_tensor: array_to_tensor -> Out OutIndex
    top_k top_k_v2: topk -> Out Indices
    transpose transpose2: transpose perm=axis
    tril_triu: tril
    trilinear_interp_v2: trilinear_interp
    unique: unique -> Out Indices Index Counts
    unpool: unpool padding=paddings
    unsqueeze unsqueeze2: unsqueeze axis=axes axis=AxesTensor axis=AxesTensorList
    viterbi_decode: viterbi_decode transition_params=Transition lengths=Length -> Scores Path
    where_index: nonzero
    while: while ->
    write_to_array: array_write
    yolo_box: yolo_box -> Boxes Scores
"""
"""A line is `legacy ops: PIR op [argument=source ...] [-> result slots]`, with `=` for an op that
keeps its name. Where an argument has several sources, the last one that is present wins."""

_Entry = tuple[str, list[list[str]], list[str] | None]
_USUAL_RESULTS = ("Out", "Output", "Y", "Result", "out")
_TYPED_VALUES = ("bool_values", "int32_values", "int64_values", "fp32_values", "fp64_values")


def _parse_table() -> dict[str, _Entry]:
    table: dict[str, _Entry] = {}
    for line in _TABLE.strip().splitlines():
        legacy, _, rest = line.partition(":")
        call, arrow, results = rest.partition("->")
        kind, *renames = call.split()
        details = [pair.split("=") for pair in renames], results.split() if arrow else None
        table |= {name: (name if kind == "=" else kind, *details) for name in legacy.split()}
    return table


_ENTRIES = _parse_table()


@functools.lru_cache(1024)
def _argument_name(source: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", source).lower()
    name = name.removesuffix("_tensor_list").removesuffix("_tensor")
    return "x" if name == "input" else SYNONYMS.get(name, name)


def translate(
    op_type: str,
    inputs: Mapping[str, tuple[str, ...]],
    attributes: Mapping[str, Any],
    outputs: Mapping[str, tuple[str, ...]],
) -> Operation:
    kind, renames, slots = _ENTRIES.get(op_type, (op_type, [], None))
    given = dict(attributes)
    for slot, names in inputs.items():
        given[slot] = Variable(names[0]) if len(names) == 1 else tuple(map(Variable, names))
    if text := given.pop("str_value", ""):  # Exact, where `value` was rounded to float32.
        given["value"] = int(text) if re.fullmatch(r"-?\d+", text) else float(text)
    for name in _TYPED_VALUES:
        if values := given.pop(name, ()):
            given["values"] = values
    renamed = {source for _, source in renames}
    keywords = {_argument_name(key): value for key, value in given.items() if key not in renamed}
    keywords |= {name: given[source] for name, source in renames if source in given}
    if slots is None:
        slots = [slot for slot in _USUAL_RESULTS if slot in outputs][:1]
    results = tuple(outputs.get(slot, ()) for slot in slots)
    name = next((names[0] for names in (*results, *outputs.values()) if names), op_type)
    if kind == "while":
        return Operation(kind, name, (keywords["condition"],))
    if kind == "array_write":
        keywords["array"] = Variable(name)
    return Operation(kind, name, keywords=keywords, results=results)
