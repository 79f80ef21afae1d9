"""Where two versions of a long text differ, found without copying either whole."""

from collections.abc import Callable
from typing import AnyStr

_LONGEST_STRIDE = 65_536


def shared_ends(old: AnyStr, new: AnyStr) -> tuple[int, int]:
    """The lengths of the head and of the tail that both have. The two don't overlap."""
    shorter = min(len(old), len(new))
    head = _agreement(lambda near, far: new.startswith(old[near:far], near), shorter)
    tail = _agreement(
        lambda near, far: new.endswith(old[-far : len(old) - near], 0, len(new) - near), shorter - head
    )
    return head, tail


def _agreement(is_equal: Callable[[int, int], bool], most: int) -> int:
    """How far two texts agree, given a comparison of any stretch of them."""
    reached, stride = 0, _LONGEST_STRIDE
    while stride:
        if reached + stride <= most and is_equal(reached, reached + stride):
            reached += stride
        else:
            stride //= 2
    return reached
