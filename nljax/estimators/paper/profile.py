"""Confidence intervals for a weakly identified γ, from the profile likelihood of each μ = 1/γ.

μ is a ratio, and on weak coverages its denominator is near 0, as with a weak instrument. The
information at the estimate is then too large, and estimate ± z·stderr is far too short. With μ held
the problem is regular. So the likelihood is maximised along a path of values of each μ in turn.
With LR(μ) twice the resulting decrease in log-likelihood,

    the interval for μ spans the values with LR(μ) ≤ z², and
    those for w and c span all of  estimate(μ) ± √(z² − LR(μ))·stderr(μ)  along the paths.

Where the likelihood is quadratic, that is estimate ± z·stderr again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax import checks
from nljax.choice.model import NestedLogit
from nljax.estimators.bounds import Box, compute_mu_bounds
from nljax.estimators.fit import Fit, Parameters
from nljax.estimators.paper.observations import Observations
from nljax.estimators.paper.per_target import PerTargetProblem, count_cells_per_fit
from nljax.estimators.scoring import SCORING
from nljax.estimators.search import MAX_STEPS, SearchResult, SearchSettings, maximize_likelihood
from nljax.estimators.starts import choose_start_count, run_multistart

_Limits = tuple[Parameters, Parameters]

_MAX_RELATIVE_STDERR = 0.04
"""The Wald interval is used if every γ's stderr is below this fraction of it. On the paper's
coverages it covers 93% at 0.08, and 95% at 0.025. One γ above it disqualifies all, since the γ are
correlated: another's stderr can be small at the estimate and large elsewhere on the profile."""

_DEFAULT_MU_BOUNDS = 0.0, 100.0
"""For an estimator without bounds. A path that reaches γ = 0.01 is treated as unbounded."""

_FIRST_STEP, _MIN_STEP = 1 / 3, 1e-9
"""A path's first step, in standard errors of μ, and its absolute minimum, above rounding error."""

_STEP_GROWTH = 1.3
"""Each step is this much longer than the last, so four reach 2 standard errors."""

# A step is at most _STEP_ATOL + _STEP_RTOL·μ, so that ten cross the usual range of 0 to 1.
_STEP_ATOL, _STEP_RTOL = 0.03, 0.25

_INTERPOLATION_GRID = np.linspace(0, 1, 5)
"""Fractions of a step at which to interpolate. The intervals then miss under 1% of their length."""

_MAX_ROOT_CHANGE, _MAX_RETRIES = 0.8, 8
"""A step across √LR = z that changes √LR by more than the first is halved and retried, up to the
second number of times per path. √LR has a kink where another μ meets its bound."""

_STOP_MARGIN = 6
"""A path stops where √LR exceeds z by this, since the likelihood does not recover from there."""


class _Interval(NamedTuple):
    """The limits of w, c and μ, concatenated."""

    low: Float[Array, " E"]
    high: Float[Array, " E"]


class _Point(NamedTuple):
    """The maximum with one μ held."""

    estimate: Float[Array, " E"]
    stderr: Float[Array, " E"]
    root: Float[Array, ""]
    """√LR, which is nearly linear in μ on each side."""


class _PathState(NamedTuple):
    params: Float[Array, " P"]
    last: _Point
    """The last accepted point, at `params`."""
    step: Float[Array, ""]
    """The next change of μ; initially 0, to evaluate the maximum itself."""
    retries: Int[Array, ""]
    interval: _Interval
    finished: Bool[Array, ""]


def compute_profile_interval(
    data: Observations, fit: Fit, stderr: Parameters, wald: _Limits, z: Float[Array, ""]
) -> _Limits:
    """Replace `wald` by the profile interval in each run where some γ is weakly identified."""
    needs_profile = fit.ok & ~(stderr.gamma <= _MAX_RELATIVE_STDERR * fit.model.gamma).all(-1)
    if checks.is_concrete(needs_profile) and not np.any(needs_profile):
        return wald
    bounds = fit.gamma_bounds
    mu_bounds = np.array(_DEFAULT_MU_BOUNDS) if bounds is None else compute_mu_bounds(bounds)
    cells = count_cells_per_fit(data.counts.shape[-2], data.nests)
    arguments = (mu_bounds, z), fit.model, stderr.gamma, needs_profile, wald
    return data.map_runs(_profile_run, *arguments, cells=cells, entries_per_cell=8, passes=64)


def _profile_run(
    data: Observations,
    shared: tuple[Array, Array],
    model: NestedLogit,
    gamma_stderr: Float[Array, " G"],
    needs_profile: Bool[Array, ""],
    wald: _Limits,
) -> _Limits:
    (mu_bounds, z), nests = shared, data.nests
    problem = PerTargetProblem.from_counts(data.counts, data.coverage, nests)
    box = Box.from_gamma(nests, None, mu_bounds)
    settings = SearchSettings(SCORING, MAX_STEPS, choose_start_count(nests.count), learn_mu=True)
    start = problem.encode_model(model)
    start = problem.replace_mu(start, box.get_mu(box.clip(start)))
    best = run_multistart(problem, box, settings, start, needs_profile)
    # The search reports zero variance for a μ on a bound.
    variance = best.mu_variance
    mu_stderr = jnp.where(variance > 0, jnp.sqrt(variance), gamma_stderr / model.gamma**2)
    first_steps = jnp.fmax(_FIRST_STEP * mu_stderr, _MIN_STEP)

    def widen_interval(path: Array, interval: _Interval) -> _Interval:
        nest, side = jnp.divmod(path, 2)
        is_active = needs_profile & ~box.fixed[nest]
        step = first_steps[nest]
        return _trace_path(problem, box, settings, best, nest, side, step, z, interval, is_active)

    # The interval must contain the estimate, which need not be the maximum-likelihood one.
    fitted_mu = jnp.where(model.gamma > 0, 1 / model.gamma, box.get_mu(best.params))
    estimate = jnp.concatenate([model.w, model.c, fitted_mu])
    low, high = lax.fori_loop(0, 2 * nests.count, widen_interval, _Interval(estimate, estimate))

    # w and c are multiples of μ, so they are unbounded where μ is.
    unbounded = box.get_mu(high) >= _DEFAULT_MU_BOUNDS[1]

    def to_parameters(limit: Array, infinity: float, gamma: Array) -> Parameters:
        w, c, _ = jnp.split(limit, [nests.targets, 2 * nests.targets])
        w, c = (jnp.where(nests.spread(unbounded), infinity, x) for x in (w, c))
        return Parameters(w, c.at[-1].set(0), gamma)

    lower = to_parameters(low, -np.inf, jnp.where(unbounded, 0, 1 / box.get_mu(high)))
    upper = to_parameters(high, np.inf, 1 / box.get_mu(low))
    return optax.tree.where(needs_profile, (lower, upper), wald)


def _trace_path(
    problem: PerTargetProblem,
    box: Box,
    settings: SearchSettings,
    best: SearchResult,
    nest: Int[Array, ""],
    upward: Int[Array, ""],
    first_step: Float[Array, ""],
    z: Float[Array, ""],
    interval: _Interval,
    is_active: Bool[Array, ""],
) -> _Interval:
    """Widen `interval` along the path of one nest's μ, from the maximum to one of its bounds."""
    is_profiled = jnp.arange(len(box.low)) == nest
    # The other μ get their limits from their own paths.
    is_updated = box.replace_mu(jnp.ones(len(interval.low), bool), is_profiled)
    bound = jnp.where(upward, box.high[nest], box.low[nest])

    def advance_path(state: _PathState) -> _PathState:
        last_mu = box.get_mu(state.params)
        mu = jnp.where(is_profiled, last_mu + jnp.where(upward, state.step, -state.step), last_mu)
        mu = box.clip(mu)
        held = Box(jnp.where(is_profiled, mu, box.low), jnp.where(is_profiled, mu, box.high))
        params = problem.replace_mu(state.params, mu)
        result = maximize_likelihood(problem, params, held, settings)
        point = _evaluate_point(problem, result, held, best, z)
        last = optax.tree.where(state.step == 0, point, state.last)

        crosses = (last.root <= z) != (point.root <= z)
        too_steep = ~result.converged | (crosses & (abs(point.root - last.root) > _MAX_ROOT_CHANGE))
        should_retry = too_steep & (state.step > 0) & (state.retries < _MAX_RETRIES)
        retry = state._replace(step=state.step / 2, retries=state.retries + 1)

        segment = _interpolate_interval(last, point, z)
        low, high = (jnp.where(is_updated, limit, jnp.nan) for limit in segment)
        old_low, old_high = state.interval
        step = jnp.where(state.step == 0, first_step, _STEP_GROWTH * state.step)
        accepted = _PathState(
            params=jnp.where(result.converged, result.params, problem.get_start(mu)),
            last=point,
            step=jnp.minimum(step, _STEP_ATOL + _STEP_RTOL * mu[nest]),
            retries=state.retries,
            interval=_Interval(jnp.fmin(old_low, low), jnp.fmax(old_high, high)),
            finished=(mu[nest] == bound) | jnp.isnan(mu[nest]) | (point.root > z + _STOP_MARGIN),
        )
        return optax.tree.where(should_retry, retry, accepted)

    zero = jnp.zeros(())
    point = _Point(interval.low, interval.low, zero)
    start = _PathState(best.params, point, zero, jnp.array(0), interval, ~is_active)
    return lax.while_loop(lambda state: ~state.finished, advance_path, start).interval


def _evaluate_point(
    problem: PerTargetProblem, result: SearchResult, held: Box, best: SearchResult, z: Array
) -> _Point:
    """A search that did not converge cannot exclude its μ, so its √LR is capped at z."""
    mu = jnp.where(held.fixed, held.low, held.get_mu(result.params))
    root = jnp.sqrt(2 * jnp.maximum(result.loss - best.loss, 0))
    return _Point(
        estimate=jnp.concatenate([*problem.decode_params(result.params), mu]),
        stderr=jnp.sqrt(jnp.concatenate(problem.compute_variances(result.params, held.fixed))),
        root=jnp.where(result.converged, root, jnp.fmin(root, z)),
    )


def _interpolate_interval(left: _Point, right: _Point, z: Float[Array, ""]) -> _Interval:
    """The union of the intervals on the segment between two points; NaN if √LR > z throughout."""
    crossing = jnp.clip((z - left.root) / (right.root - left.root), 0, 1)
    first, last = jnp.where(left.root <= z, 0, crossing), jnp.where(right.root <= z, 1, crossing)
    fraction = (first + (last - first) * _INTERPOLATION_GRID)[:, None]
    line = jax.tree.map(lambda a, b: (1 - fraction) * a + fraction * b, left, right)
    radius = jnp.sqrt(jnp.maximum(z**2 - line.root**2, 0)) * line.stderr
    radius = jnp.where(jnp.isnan(radius), jnp.inf, radius)  # From 0 × an infinite error.
    accepted = (left.root <= z) | (right.root <= z)
    low, high = (line.estimate - radius).min(0), (line.estimate + radius).max(0)
    return _Interval(jnp.where(accepted, low, jnp.nan), jnp.where(accepted, high, jnp.nan))
