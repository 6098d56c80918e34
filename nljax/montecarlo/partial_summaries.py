"""Summaries of run ranges, and their deterministic merge order.

Floating-point sums depend on their order. So partial summaries merge only as siblings of one fixed
binary tree over the run numbers, whether a thread, a cluster's worker or a resumed job merges them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from nljax.montecarlo.summary import Summary


class PartialSummary(NamedTuple):
    """Of runs `start` to `stop` at one point."""

    point: int
    start: int
    stop: int
    summary: Summary

    @property
    def run_count(self) -> int:
        return self.stop - self.start

    def merge_with(self, later: "PartialSummary") -> "PartialSummary":
        return self._replace(stop=later.stop, summary=self.summary.merge_with(later.summary))


def append_partial(partials: Sequence[PartialSummary], new: PartialSummary) -> list[PartialSummary]:
    """Append `new`, whose runs follow those of `partials`, and merge all siblings."""
    stack = list(partials)
    while stack and _are_siblings(stack[-1], new):
        new = stack.pop().merge_with(new)
    return [*stack, new]


def merge_partials(partials: Sequence[PartialSummary]) -> PartialSummary:
    return functools.reduce(PartialSummary.merge_with, partials)


def _are_siblings(left: PartialSummary, right: PartialSummary) -> bool:
    is_aligned = right.stop % (2 * left.run_count) == 0
    return left.point == right.point and left.run_count == right.run_count and is_aligned
