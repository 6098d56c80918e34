"""Sample daily patrols whose marginal probabilities equal a coverage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nljax import checks
from nljax._backend.compilation import cached_jit
from nljax.checks import Numbers
from nljax.numerics.groups import encode_groups

MAX_CELLS = 10**8

_SCALE = 1 << 40
"""Probabilities are rounded down to integer multiples of 1 / _SCALE, so that no floating-point
error can add a patrol."""


def schedule(
    key: PRNGKeyArray,
    coverage: Annotated[Numbers, " N"],
    days: int = 30,
    *,
    groups: Sequence[int | str] | Numbers | None = None,
    balanced: bool = False,
) -> Bool[Array, "days N"]:
    """Which targets to patrol each day, by systematic sampling in a fresh random order.

    On each day, each target is patrolled with exactly its coverage as probability, and the number
    of patrols is the coverage's sum, rounded up or down. With `groups`, the same holds within each
    group. Keep the key secret.

    Days are independent by default. With `balanced=True`, each target's total is `days` times its
    coverage, rounded up or down, so an observer who counts patrols can predict the last days.
    """
    checks.check_key(key)
    values = checks.as_numeric_array("coverage", coverage)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"coverage must have one entry per target, but has shape {values.shape}.")
    days = checks.check_count("days", days, maximum=MAX_CELLS // len(values))
    group = None if groups is None else encode_groups(groups, len(values))[0]
    sample_days = _sample_balanced_days if balanced else _sample_independent_days
    return sample_days(key, checks.check_coverage(values, len(values)), group, days)


@cached_jit(passes=lambda key, coverage, group, days: days)
def _sample_independent_days(
    key: PRNGKeyArray, coverage: Float[Array, " N"], group: Int[Array, " N"] | None, days: int
) -> Bool[Array, "days N"]:
    weights = jnp.floor(coverage * _SCALE).astype(int)
    orders, offsets = _draw_orders_and_offsets(key, len(coverage), group, jnp.full(days, _SCALE))
    return jax.vmap(lambda *draws: _sample_systematic(weights, _SCALE, *draws))(orders, offsets)


@cached_jit(passes=lambda key, coverage, group, days: days)
def _sample_balanced_days(
    key: PRNGKeyArray, coverage: Float[Array, " N"], group: Int[Array, " N"] | None, days: int
) -> Bool[Array, "days N"]:
    """Round each target's total without bias, then sample its days without replacement.

    A day's probabilities are remaining patrols / remaining days. That ratio is a martingale which
    starts at the coverage, so every day's marginals are exact. If its sum over a group, or over all
    targets, lies between two integers, the day's count is one of them and the sum stays between.
    """

    def sample_day(remaining_patrols: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        patrols = _sample_systematic(remaining_patrols, *inputs)
        return remaining_patrols - patrols, patrols

    # Row 0 rounds the totals. The other rows are the days, with the remaining days as denominator.
    denominators = jnp.append(_SCALE, jnp.arange(days, 0, -1))
    orders, offsets = _draw_orders_and_offsets(key, len(coverage), group, denominators)
    weights = jnp.floor(coverage * _SCALE)
    # The integer product may wrap modulo 2**64, which preserves only its remainder.
    remainders = weights.astype(int) * days % _SCALE
    quotients = jnp.round((weights * days - remainders) / _SCALE).astype(int)
    totals = quotients + _sample_systematic(remainders, _SCALE, orders[0], offsets[0])
    return lax.scan(sample_day, totals, (denominators[1:], orders[1:], offsets[1:]))[1]


def _sample_systematic(
    weights: Int[Array, " N"],
    denominator: int | Int[Array, ""],
    order: Int[Array, " N"],
    offset: Int[Array, ""],
) -> Bool[Array, " N"]:
    """Select each target with probability `weights / denominator`, for a uniform `offset`.

    A target is selected if the cumulative weight along `order` reaches a multiple of `denominator`.
    """
    ordered_weights = weights[order]
    is_selected = (offset + jnp.cumsum(ordered_weights)) % denominator < ordered_weights
    return jnp.zeros(len(order), bool).at[order].set(is_selected)


def _draw_orders_and_offsets(
    key: PRNGKeyArray,
    target_count: int,
    group: Int[Array, " N"] | None,
    denominators: Int[Array, " rows"],
) -> tuple[Int[Array, "rows N"], Int[Array, " rows"]]:
    """Per row, a random permutation with contiguous groups, and an offset below the denominator."""

    def draw_row(row: Array, denominator: Array) -> tuple[Array, Array]:
        order_key, offset_key = jax.random.split(jax.random.fold_in(key, row))
        bits = jax.random.bits(order_key, (target_count,), jnp.uint32)
        return bits, jax.random.randint(offset_key, (), 0, denominator)

    # A Fisher-Yates shuffle of all rows at once: XLA's sort is many times slower.
    def insert_target(target: Array, orders: Array) -> Array:
        index = bits[target].astype(int) * (target + 1) >> 32
        orders = orders.at[target, rows].set(orders[index, rows])
        return orders.at[index, rows].set(target.astype(jnp.int32))

    rows = jnp.arange(len(denominators))
    bits, offsets = jax.vmap(draw_row, out_axes=(1, 0))(rows, denominators)
    orders = lax.fori_loop(0, target_count, insert_target, jnp.zeros(bits.shape, jnp.int32))
    if group is not None:
        # Sort by the index at which each target's group first occurs.
        first_index = jnp.full(orders.shape, target_count).at[group[orders], rows]
        first_index = first_index.min(jnp.arange(target_count)[:, None])[group[orders], rows]
        orders = orders[jnp.argsort(first_index, axis=0, stable=True), rows]
    return orders.T, offsets
