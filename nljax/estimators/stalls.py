"""Distinguish a likelihood without a maximum from a search that stalled on a huge feature.

In both cases the probability of an empty cell vanishes, and its curvature dominates the information
until Newton's decrement is tiny. Only in the second can the other cells still lower the loss.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax.estimators.bounds import Box
from nljax.estimators.problem import Problem
from nljax.estimators.search import (
    SearchResult,
    SearchSettings,
    compute_tie_tolerance,
    maximize_likelihood,
)

_VANISHING_COUNT = 1e-4
"""An empty cell's expected count below this may be tending to 0. A diverging search stops when it
is about 10⁻⁷."""

_MIN_LOG_DECREASE = 0.1
"""A diverging step lowers that cell's log-probability by about 1, and a step at a maximum by 0."""

_LOG_UNDERFLOW = -708
"""Below this log-probability `exp` gives 0, so the cell no longer influences a step."""

_EXTRAPOLATION_STEPS = 1000
"""Enough scoring steps to take a vanishing cell below `_LOG_UNDERFLOW`."""

_MAX_SEARCHES = 8
"""Each resumed search passes the outliers of one magnitude. Attack logs have few of those."""


class _ResumeState(NamedTuple):
    search_count: Int[Array, ""]
    start: Float[Array, " P"]
    best: SearchResult
    is_stalled: Bool[Array, ""]


def maximize_past_stalls(
    problem: Problem, start: Float[Array, " P"], box: Box, settings: SearchSettings
) -> SearchResult:
    """Maximize, and while the loss improves resume with a step that ignores the vanishing cells."""

    def compute_next_start(stalled: SearchResult) -> Float[Array, " P"]:
        held = jnp.ones(len(box.low), bool)
        extrapolated = stalled.params + _EXTRAPOLATION_STEPS * stalled.step
        extrapolated = box.replace_mu(extrapolated, box.get_mu(stalled.params))
        _, gradient, solve, _ = problem.linearize(extrapolated)
        # From the stalled point, so that a direction without a maximum is detected again.
        return stalled.params + solve(-gradient, held, jnp.zeros(len(held))).direction

    def resume_search(state: _ResumeState) -> _ResumeState:
        result = maximize_likelihood(problem, state.start, box, settings)
        tie = compute_tie_tolerance(result.loss)
        is_better = (state.search_count == 0) | (result.loss < state.best.loss - tie)
        is_stalled = is_better & result.converged & is_diverging(problem, result, result.singular)
        next_start = lax.cond(is_stalled, compute_next_start, lambda result: result.params, result)
        best = optax.tree.where(is_better, result, state.best)
        return _ResumeState(state.search_count + 1, next_start, best, is_stalled)

    def should_resume(state: _ResumeState) -> Array:
        return state.is_stalled & (state.search_count < _MAX_SEARCHES)

    best = SearchResult.from_start(start, box)
    initial = _ResumeState(jnp.array(0), start, best, jnp.array(True))
    return lax.while_loop(should_resume, resume_search, initial).best


def is_diverging(
    problem: Problem, result: SearchResult, singular: Bool[Array, ""]
) -> Bool[Array, ""]:
    """Whether the likelihood stopped rising only because an empty cell's probability nears 0.

    With very many attacks such a cell drops out of the information first, which leaves it singular.
    """
    threshold = jnp.log(_VANISHING_COUNT / problem.counts.sum())

    def count_cells(counts: Array, periods: Any) -> Array:
        current = problem.log_probs(result.params, periods)
        stepped = problem.log_probs(result.params + result.step, periods)
        empty = (counts == 0) & (counts.sum(1, keepdims=True) > 0)
        vanishing = empty & (current < threshold) & (current > -jnp.inf)
        falling = (stepped < current - _MIN_LOG_DECREASE) & (current > _LOG_UNDERFLOW)
        return (vanishing & (falling | singular)).sum(dtype=float)

    return problem.sum_over_blocks(count_cells, 1) > 0
