"""An upper bound on the defender's utility F, by Lagrangian relaxation of the budget.

With Z = Σ_nests V, (F − δ)·Z is a sum over nests of terms H that `relaxation` defines. So for any
threshold δ and any price λ ≥ 0 on the budget B,

    F ≤ δ + max(L, 0) / min Z,      L = λB + Σ_nests max (H − λΣx).

Each nest's maximum is bounded over cells of its log S. The cell with the largest bound is halved,
in every nest at once, until L ≤ 0 or L stops falling.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from nljax._backend.compilation import cached_jit
from nljax.choice.model import NestedLogit
from nljax.choice.probabilities import compute_choice
from nljax.defence.payoffs import Payoffs
from nljax.defence.relaxation import Range, Relaxation

_MAX_CUTS = 400
"""About 32 are needed at γ = 10, and this many near γ = 300."""

_STALL_WINDOW, _MIN_DECREASE = 12, 0.03
"""Splitting stops when the first number of cuts lowers L by less than the second, relatively."""

_SLACK_RATIO, _SLACK_RANGE = 0.02, (2e-8, 1e-3)
"""While L is far above 0, η need only minimize it to this relative tolerance. The minimum slack
is a fiftieth of the tightest default tolerance."""

_MIN_GAIN = 1e-9
"""A target's maximum divides by its gain. Raising that only raises the bound."""


class Bound(NamedTuple):
    lagrangian: Float[Array, ""]
    """If this is 0 or less, F ≤ δ for every feasible coverage."""
    value: Float[Array, ""]
    """The upper bound on F."""
    maximizers: Float[Array, "2 N"]
    """As in `CellBound`, from each nest's last cut."""
    mixture: Float[Array, " N"]


class _Partition(NamedTuple):
    """Each nest's cells, in the first `cuts` + 1 of C columns."""

    cuts: Int[Array, ""]
    low: Float[Array, "G C"]
    high: Float[Array, "G C"]
    bounds: Float[Array, "G C"]
    """−∞ in unused columns."""
    history: Float[Array, " window"]
    """L after each of the last cuts."""
    maximizers: Float[Array, "2 N"]
    mixture: Float[Array, " N"]


@cached_jit(passes=2**11)
def compute_upper_bound(
    model: NestedLogit,
    payoffs: Payoffs,
    incumbent: Float[Array, " N"],
    threshold: Array,
    price: Array,
) -> Bound:
    """Try to prove F ≤ δ = `threshold` within the limits. Any scalar `price` ≥ 0 is valid."""
    relaxation, nests = _build_relaxation(model, payoffs, incumbent, threshold, price), model.nests
    _, log_sum_range = relaxation.compute_ranges()
    nest_index = jnp.arange(nests.count)

    def split_cells(state: _Partition) -> _Partition:
        largest, new_index = state.bounds.argmax(1), state.cuts + 1
        low, high, parent = (x[nest_index, largest] for x in (state.low, state.high, state.bounds))
        middle = (low + high) / 2
        halves = Range(jnp.stack([low, middle]), jnp.stack([middle, high]))
        slack = jnp.clip(_SLACK_RATIO * state.history[-1], *_SLACK_RANGE) / nests.count
        children = jax.vmap(relaxation.bound_cell, (0, None))(halves, slack)

        # The lower half overwrites its parent, whose bound still holds for both halves.
        lower, upper = jnp.minimum(children.value, parent)
        bounds = state.bounds.at[nest_index, largest].set(lower).at[:, new_index].set(upper)
        lagrangian = relaxation.price * payoffs.limits.budget + bounds.max(1).sum()
        lower_is_larger = nests.spread(children.value[0] >= children.value[1])
        return _Partition(
            cuts=new_index,
            low=state.low.at[:, new_index].set(middle),
            high=state.high.at[nest_index, largest].set(middle).at[:, new_index].set(high),
            bounds=bounds,
            history=jnp.append(state.history[1:], lagrangian),
            maximizers=jnp.where(lower_is_larger, *children.maximizers),
            mixture=jnp.where(lower_is_larger, *children.mixture),
        )

    def is_improving(state: _Partition) -> Array:
        oldest, latest = state.history[0], state.history[-1]
        decreasing = (latest < (1 - _MIN_DECREASE) * oldest) | (oldest == jnp.inf)
        return (state.cuts < _MAX_CUTS) & (latest > 0) & decreasing

    zeros = jnp.zeros((nests.count, _MAX_CUTS + 1))
    initial = _Partition(
        cuts=jnp.array(0),
        low=zeros.at[:, 0].set(log_sum_range.low),
        high=zeros.at[:, 0].set(log_sum_range.high),
        bounds=(zeros - jnp.inf).at[:, 0].set(jnp.inf),
        history=jnp.full(_STALL_WINDOW, jnp.inf),
        maximizers=jnp.zeros((2, nests.targets)),
        mixture=jnp.zeros(nests.targets),
    )
    final = lax.while_loop(is_improving, split_cells, initial)

    # Only L ≤ 0 is a proof. A NaN falls through to the best payoff, which always bounds F.
    lagrangian, min_z = final.history[-1], jnp.exp(relaxation.mu * log_sum_range.low).sum()
    value = threshold + payoffs.span * jnp.where(lagrangian <= 0, 0, lagrangian / min_z)
    ceiling = (payoffs.penalty + (payoffs.reward - payoffs.penalty) * payoffs.limits.high).max()
    value = jnp.fmin(value, ceiling)
    return Bound(payoffs.span * lagrangian, value, final.maximizers, final.mixture)


def _build_relaxation(
    model: NestedLogit, payoffs: Payoffs, incumbent: Float[Array, " N"], threshold: Any, price: Any
) -> Relaxation:
    """Shift every c so that Z = 1 at the `incumbent` coverage, which keeps L well scaled."""
    nests, span = model.nests, payoffs.span
    gamma = jnp.where(nests.lone, 1, model.gamma)
    target_gamma = nests.spread(gamma)
    scaled_utility = target_gamma * (model.w * incumbent + model.c)
    inclusive = compute_choice(scaled_utility, 1 / gamma, nests).inclusive
    return Relaxation(
        nests=nests,
        mu=1 / gamma,
        slope=target_gamma * model.w,
        offset=target_gamma * (model.c - jax.nn.logsumexp(inclusive / gamma)),
        gain=jnp.maximum((payoffs.reward - payoffs.penalty) / span, _MIN_GAIN),
        base=(payoffs.penalty - threshold) / span,
        limits=Range(payoffs.limits.low, payoffs.limits.high),
        price=price / span,
    )
