"""Minimize the bound over the budget's price, by Kelley's cutting planes.

The Lagrangian is convex in the price, and its slope there is the budget left unspent.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from nljax.defence.bound import Bound
from nljax.defence.payoffs import Payoffs

_MAX_TRIALS = 8
"""A node that this many prices do not prune is cheaper to branch."""

_BRACKET_FACTOR = 3

_MIN_PRICE = 1e-3
"""Relative to the payoffs' span per target. Below it the next trial price is 0."""

_BRACKET_MARGIN = 0.05
"""A trial price stays this fraction of the bracket from each end, so that the bracket shrinks."""


class _Trial(NamedTuple):
    price: float
    unspent: float
    bound: Bound


def search_price(
    compute_bound: Callable[[float], Bound], node: Payoffs, price: float, cutoff: float
) -> tuple[float, float, list[Bound]]:
    """Return the minimum bound, the next trial price, and the bounds at the bracket's ends."""
    bracket: dict[bool, _Trial] = {}
    value = math.inf
    for _ in range(_MAX_TRIALS):
        bound = compute_bound(price)
        value = min(value, float(bound.value))
        unspent = float(node.limits.budget - bound.mixture.sum())
        is_too_high = unspent > 0
        bracket[is_too_high] = _Trial(price, unspent, bound)
        is_finite = math.isfinite(bound.lagrangian + unspent)
        if value <= cutoff or (is_too_high and price == 0) or not is_finite:
            break
        if len(bracket) == 1:
            min_price = float(_MIN_PRICE * node.span / len(bound.mixture))
            lowered = price / _BRACKET_FACTOR * (price > min_price)
            price = lowered if is_too_high else max(_BRACKET_FACTOR * price, min_price)
            continue
        price, promising = _intersect_tangents(bracket[False], bracket[True])
        if not promising:
            break
    return value, price, [trial.bound for trial in bracket.values()]


def _intersect_tangents(low: _Trial, high: _Trial) -> tuple[float, bool]:
    """Return the price where the tangents meet, and whether it could halve the Lagrangian."""
    left, right = float(low.bound.lagrangian), float(high.bound.lagrangian)
    price = left - right + high.unspent * high.price - low.unspent * low.price
    price /= high.unspent - low.unspent
    lower_bound = left + low.unspent * (price - low.price)
    if lower_bound > min(left, right) / 2:
        inside = low.price <= price <= high.price
        return price if inside else (low.price + high.price) / 2, False
    margin = _BRACKET_MARGIN * (high.price - low.price)
    return min(max(price, low.price + margin), high.price - margin), True
