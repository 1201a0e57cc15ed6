"""The arguments with which a decode kernel reads the scales of 4-bit weights."""

from .args import I32, Args


class GroupArgs(Args):
    """They hold for all the weights of a launch. `core/nibbles.py` has the layout."""

    group_shift: I32  # from a unit of a row to its group
    group_bytes: I32  # of a group's scale, and of its zero point if it has one
    group_bf16: I32  # else those are in fp16, or in e8m0
