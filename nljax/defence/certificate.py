"""Close the gap between the incumbent coverage and the bound, by best-first branch and bound."""

import functools
import heapq
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from nljax._backend.compilation import compile_ahead
from nljax.choice.model import NestedLogit
from nljax.defence.bound import Bound, compute_upper_bound
from nljax.defence.payoffs import Payoffs
from nljax.defence.pricing import search_price
from nljax.defence.search import DEFAULT_START_COUNT, Game, Point, maximize_from_starts

# Up to 20 targets, branching closes a gap to 10⁻⁶ within about 100 nodes. Beyond that it is slow,
# but the relaxation alone leaves about 3·10⁻³ at 100 targets, and less at more.
_MAX_TIGHT_TARGETS, _TIGHT_TOLERANCE, _LOOSE_TOLERANCE = 20, 1e-6, 3e-3

_TIGHT_WORK_LIMIT = 1000
"""Nodes get the tight tolerance until nodes × targets reaches this. They are cheap, and they often
find a better plan."""

_MAX_NODES = 2000

_GAP_FRACTION = 0.9
"""The fraction of the gap that a bound tries to prove, which leaves a margin for rounding."""

_MIN_CHILD_FRACTION = 0.2
"""Each child gets at least this fraction of the target's range, so that both shrink."""


def get_default_tolerance(target_count: int) -> float:
    return _TIGHT_TOLERANCE if target_count <= _MAX_TIGHT_TARGETS else _LOOSE_TOLERANCE


def compile_certificate_ahead(model: NestedLogit, payoffs: Payoffs) -> None:
    """For one attacker and one budget."""
    coverage, scalar = np.zeros(model.nests.targets), np.zeros(())
    compile_ahead(compute_upper_bound, model, payoffs, coverage, scalar, scalar)
    if len(coverage) <= _MAX_TIGHT_TARGETS:  # With more targets, the root bound usually suffices.
        starts = np.zeros((DEFAULT_START_COUNT, len(coverage)))
        compile_ahead(maximize_from_starts, Game.from_single(model, payoffs), starts)


@dataclass
class _Node:
    """A box of coverages, with its parent's bound and price."""

    bound: float
    price: float
    payoffs: Payoffs = field(repr=False)

    def __lt__(self, other: "_Node") -> bool:
        """A heap then gives the largest bound first."""
        return self.bound > other.bound


@dataclass
class Certifier:
    """Branch and bound, which replaces the incumbent `best` when it finds a better point."""

    model: NestedLogit
    payoffs: Payoffs
    best: Point
    tolerance: float
    """Relative to the payoffs' span."""

    def prove_upper_bound(self) -> float:
        """The bound is valid even after `_MAX_NODES`, but may then exceed the tolerance."""
        root = self._bound_node(self.payoffs, self.best.price, self._get_gap(0))
        heap = [_Node(float(root.value), float(self.best.price), self.payoffs)]
        proven = -math.inf
        for gap in map(self._get_gap, range(1, _MAX_NODES + 1)):
            if not heap or heap[0].bound <= self.best.value + gap:
                break
            node = heapq.heappop(heap)
            compute_bound = functools.partial(self._bound_node, node.payoffs, gap=gap)
            cutoff = float(self.best.value + gap)
            bound, price, bracket = search_price(compute_bound, node.payoffs, node.price, cutoff)
            maximizers = np.vstack([end.maximizers for end in bracket])
            if bound > cutoff:
                mixtures = np.array([end.mixture for end in bracket])
                self._improve_incumbent(np.vstack([maximizers, mixtures, mixtures.mean(0)]))
            bound = min(bound, node.bound)
            if bound <= self.best.value + gap:
                proven = max(proven, bound)
                continue
            for child in _split_node(node.payoffs, maximizers):
                heapq.heappush(heap, _Node(bound, price, child))
        return max(proven, float(self.best.value), *(node.bound for node in heap))

    def _get_gap(self, node_count: int) -> float:
        is_early = node_count * self.model.nests.targets < _TIGHT_WORK_LIMIT
        tolerance = min(self.tolerance, _TIGHT_TOLERANCE) if is_early else self.tolerance
        return float(self.payoffs.span * tolerance)

    def _bound_node(self, node: Payoffs, price: Any, gap: float) -> Bound:
        threshold, price = np.array(self.best.value + _GAP_FRACTION * gap), np.array(price, float)
        bound = compute_upper_bound(self.model, node, self.best.coverage, threshold, price)
        return jax.device_get(bound)

    def _improve_incumbent(self, starts: Float[np.ndarray, "S N"]) -> None:
        """The relaxation's maximisers lead to the optima that random starts miss."""
        starts = starts.take(range(DEFAULT_START_COUNT), 0, mode="wrap")
        game = Game.from_single(self.model, self.payoffs)
        candidate = jax.device_get(maximize_from_starts(game, starts))
        if candidate.value > self.best.value:
            self.best = candidate


def _split_node(node: Payoffs, maximizers: Float[np.ndarray, "S N"]) -> list[Payoffs]:
    """Split the target on which the maximisers differ most, or else the widest."""
    low, high, budget = node.limits
    maximizers = np.where(np.isnan(maximizers), low, maximizers)
    target = np.argmax(np.ptp(maximizers, axis=0) + 0.01 * (high - low))
    middle = (maximizers[:, target].min() + maximizers[:, target].max()) / 2
    margin = _MIN_CHILD_FRACTION * (high - low)[target]
    left_high, right_low = np.array(high), np.array(low)
    split = np.clip(middle, low[target] + margin, high[target] - margin)
    left_high[target] = right_low[target] = split
    return [
        node.with_limits(low=lo, high=np.minimum(hi, lo + max(budget - lo.sum(), 0)))
        for lo, hi in ((low, left_high), (right_low, high))
        if lo is low or lo.sum() <= budget
    ]
