"""The list of passes that a configuration holds, under our names or Paddle's."""

from __future__ import annotations

from collections.abc import Iterable

from fusewright.compat.paddle.absent import refusal
from fusewright.engine.options import built_in_passes

_COUNTERPARTS = {
    "common_subexpressions": "common_subexpression_elimination_pass",
    "fold_batch_norm": "conv_bn_fuse_pass conv_eltwiseadd_bn_fuse_pass conv2d_bn_fuse_pass",
    "fold_constants": "constant_folding_pass",
    "fuse_epilogues": "fc_fuse_pass matmul_add_act_fuse_pass conv_elementwise_add_act_fuse_pass",
    "layer_norm": "layer_norm_fuse_pass",
    "layernorm_shift_partition": "layernorm_shift_partition_fuse_pass",
    "attention": "multihead_matmul_fuse_pass multihead_matmul_fuse_pass_v2 vit_attention_fuse_pass",
    "simplify": "identity_op_clean_pass simplify_with_basic_ops_pass",
}
_OURS = {theirs: ours for ours, names in _COUNTERPARTS.items() for theirs in names.split()}


def our_name(name: str) -> str:
    return _OURS.get(name, name)


def default_passes() -> list[str]:
    return [each.name for each in built_in_passes()]


class PassBuilder:
    """An editable list of passes, at first the cpu back end's. Names are checked on compiling."""

    def __init__(self) -> None:
        self._names = default_passes()
        self.dumps = False

    def all_passes(self) -> list[str]:
        return list(self._names)

    def set_passes(self, passes: Iterable[str]) -> None:
        self._names = list(map(our_name, passes))

    def append_pass(self, name: str) -> None:
        self._names.append(our_name(name))

    def insert_pass(self, index: int, name: str) -> None:
        self._names.insert(index, our_name(name))

    def delete_pass(self, name: str) -> None:
        """Remove a pass. As in Paddle, a name that is not in the list is no error."""
        self._names = [kept for kept in self._names if kept != our_name(name)]

    def analysis_passes(self) -> list[str]:
        return []

    append_analysis_pass = refusal("analysis passes", "Use append_pass.")

    def turn_on_debug(self) -> None:
        self.dumps = True

    def debug_string(self) -> str:
        return "".join(["Passes to apply:\n", *(f"  - {name}\n" for name in self._names)])
