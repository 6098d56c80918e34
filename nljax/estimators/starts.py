"""Search from several values of μ = 1/γ, since scarce data give the likelihood local maxima.

The starts come in this order, after `first_start` if there is one:

1. every μ in the middle of its bounds, then at γ's lower bound, and then at its upper one;
2. the best μ so far, with one nest's flipped to its far bound, for each nest in turn;
3. the same with two nests, whose indices are one further apart in each round.

Local maxima mostly have some γ on a bound, which is why the later starts lie there.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Integer

from nljax import checks
from nljax.estimators.bounds import Box
from nljax.estimators.problem import Problem
from nljax.estimators.search import (
    LOSS_TIE,
    SearchResult,
    SearchSettings,
    compute_tie_tolerance,
    maximize_likelihood,
)
from nljax.estimators.stalls import maximize_past_stalls

_UNIFORM_STARTS = 3

_MAX_FLIPS = 24
"""With more nests than this, several are flipped at once, so that the cost stays bounded."""

_MAX_RELATIVE_STDERR = 0.1
"""If every γ has a smaller relative standard error, the loss is too sharply curved to have a second
minimum that fits the counts as well."""


def choose_start_count(nest_count: int, requested: int | None = None) -> int:
    if requested is not None:
        return checks.check_count("starts", requested)
    return _UNIFORM_STARTS + min(2 * nest_count, _MAX_FLIPS)


class _State(NamedTuple):
    start_count: Int[Array, ""]
    best: SearchResult
    is_multimodal: Bool[Array, ""]
    needs_restart: Bool[Array, ""]


def run_multistart(
    problem: Problem,
    box: Box,
    settings: SearchSettings,
    first_start: Float[Array, " P"] | None,
    is_valid: Bool[Array, ""],
) -> SearchResult:
    """The best local maximum. It stops early once that is conclusive, or enough starts agree."""
    local_search = maximize_past_stalls if problem.may_have_huge_features else maximize_likelihood
    max_starts = settings.starts if settings.learn_mu else 1

    def is_unfinished(state: _State) -> Array:
        return state.needs_restart & (state.start_count < max_starts)

    def run_next_start(state: _State) -> _State:
        is_first, index = state.start_count == 0, state.start_count - (first_start is not None)
        start = problem.get_start(_choose_start_mu(index, box, box.get_mu(state.best.params)))
        start = start if first_start is None else jnp.where(is_first, first_start, start)
        result = local_search(problem, start, box, settings)

        tie = compute_tie_tolerance(result.loss)
        is_tied = abs(result.loss - state.best.loss) < tie
        is_multimodal = state.is_multimodal | ~(is_first | is_tied)
        is_better = _compute_merit(result, box) < _compute_merit(state.best, box) - tie / 100
        best = optax.tree.where(is_first | is_better, result, state.best)
        is_confirmed = ~is_multimodal & _has_consensus(index + 1, best, box)
        is_done = _is_conclusive(best, box, problem) | is_confirmed
        return _State(state.start_count + 1, best, is_multimodal, ~is_done)

    placeholder = SearchResult.from_start(problem.get_start(jnp.ones(len(box.low))), box)
    initial = _State(jnp.array(0), placeholder, jnp.array(False), is_valid)
    return lax.while_loop(is_unfinished, run_next_start, initial).best


def _is_regular(result: SearchResult, box: Box) -> Bool[Array, ""]:
    """A bound can hide a flat direction, so only a maximum inside the box is surely unique."""
    return result.converged & ~result.singular & ~box.is_on_bound(result.params).any()


def _compute_merit(result: SearchResult, box: Box) -> Float[Array, ""]:
    """The loss, with ties going to a search that converged, and then to a regular one."""
    bonus = compute_tie_tolerance(result.loss) * (1.0 * result.converged + _is_regular(result, box))
    return jnp.where(jnp.isfinite(result.loss), result.loss - bonus, jnp.inf)


def _is_conclusive(result: SearchResult, box: Box, problem: Problem) -> Bool[Array, ""]:
    """Whether the fit is perfect, or has a plausible loss and a precise estimate of every γ.

    The true model's loss is about half the number of cells. A model that fits far worse is
    misspecified, and may have several sharp maxima.
    """
    max_stderr = _MAX_RELATIVE_STDERR * box.get_mu(result.params)
    is_precise = (result.mu_variance < max_stderr**2).all()
    is_plausible = result.loss < problem.counts.size
    return _is_regular(result, box) & ((result.loss < LOSS_TIE) | (is_precise & is_plausible))


def _has_consensus(votes: Integer[Array, ""], best: SearchResult, box: Box) -> Bool[Array, ""]:
    """Two starts that agree inside the box are enough, and so are three with one γ on a bound."""
    bound_count = box.is_on_bound(best.params).sum()
    return ((votes >= 2) & (bound_count == 0)) | ((votes >= _UNIFORM_STARTS) & (bound_count <= 1))


def _choose_start_mu(
    index: Integer[Array, ""], box: Box, best: Float[Array, " G"]
) -> Float[Array, " G"]:
    # Without bounds, or with very wide ones, the starts still lie where μ usually does.
    unbounded = box.low == -jnp.inf
    high = jnp.where(box.high >= 100, jnp.maximum(1, box.low), box.high)
    low = jnp.select([unbounded, box.low < high / 1000], [0, high / 100], box.low)
    middle = (low + high) / 2

    # Without bounds the first start is μ = 0, where within-nest shares determine the slopes.
    uniform = jnp.select(
        [index == 0, index == 1],
        [jnp.where(unbounded, low, middle), jnp.where(unbounded, middle, high)],
        jnp.where(unbounded, high, low),
    )

    cycle = max(min(len(best), _MAX_FLIPS), 1)
    offset, first = jnp.divmod(index - _UNIFORM_STARTS, cycle)
    flip_group = jnp.arange(len(best)) % cycle
    is_flipped = (flip_group == first) | (flip_group == (first + offset) % cycle)
    flipped = jnp.where(is_flipped, jnp.where(best > middle, low, high), best.clip(low, high))
    return jnp.where(index < _UNIFORM_STARTS, uniform, flipped)
