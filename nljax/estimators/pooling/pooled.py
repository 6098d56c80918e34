"""`nl.pooled`."""

from __future__ import annotations

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nljax import checks
from nljax._backend.device import is_cpu, require_memory
from nljax.checks import Numbers
from nljax.choice.attacker import Attacker
from nljax.choice.model import NestedLogit
from nljax.choice.nests import Gamma, Nests
from nljax.estimators.batches import expand_batch_rank
from nljax.estimators.bounds import GAMMA_BOUNDS, check_gamma_bounds
from nljax.estimators.fit import (
    Estimate,
    Evidence,
    Fit,
    Parameters,
    Status,
    mask_failed_runs,
    select_first_failure,
)
from nljax.estimators.paper.observations import Observations
from nljax.estimators.pooling.draws import choose_draw_count, sample_coefficients
from nljax.estimators.pooling.hierarchy import Hierarchy, Periods
from nljax.estimators.pooling.hyperparameters import find_mode
from nljax.estimators.pooling.posterior import Mode, Posterior
from nljax.estimators.pooling.precision import prefers_elimination
from nljax.numerics.implicit import forbid_derivatives

_NO_DERIVATIVE = "pooled cannot be differentiated; use mle, or stop_gradient on its arguments."


def pooled(
    counts: Annotated[Numbers, "*batch K N"],
    coverage: Annotated[Numbers, "K N"],
    nests: Nests | Numbers | Attacker,
    *,
    gamma: Gamma | None = None,
) -> Fit:
    """Estimate an attacker from few attacks, by partial pooling across targets.

    Each target's slope and constant shrink toward the other targets', more so if it has few
    attacks. The estimate is the posterior's mode, and `fit.draws` samples attackers from the
    posterior. Any number of coverages will do, also with no attacks. A learned γ is 1 or more.

    Examples:
        >>> import nljax as nl
        >>> fit = nl.pooled([[3, 0, 1, 0]], [[0, 1, 0.5, 0.5]], [0, 0, 1, 1])
        >>> bool(fit.ok), fit.draws(jax.random.key(0), 64).batch
        (True, (64,))
    """
    observations = Observations.from_arguments(
        "pooled", counts, coverage, nests, gamma, check_identified=False
    )
    if not checks.is_concrete(observations):
        observations = forbid_derivatives(_NO_DERIVATIVE, observations)
    estimate, mode = observations.map_runs(_fit_run, None, **_get_size_hints(observations))
    gamma_bounds = check_gamma_bounds(GAMMA_BOUNDS) if observations.gamma is None else None
    return Fit.from_estimate(estimate, _PosteriorEvidence(*observations, mode=mode), gamma_bounds)


def count_cells(period_count: int, nests: Nests, per_target_count: int = 2) -> int:
    """About the size of the widest array that a search holds."""
    cell_count = period_count * nests.targets * per_target_count // 2
    if prefers_elimination(period_count, nests, per_target_count):
        return cell_count + int((~nests.lone).sum()) * period_count**2 // 2
    return max(cell_count // 16, (per_target_count * nests.targets) ** 2 // 2)


def _get_size_hints(observations: Observations) -> dict[str, Any]:
    """A CPU takes the runs in turn, as LAPACK does its work."""
    cell_count = count_cells(observations.counts.shape[-2], observations.nests)
    width = 1 if is_cpu() else None
    return {"cells": cell_count, "entries_per_cell": 4, "passes": 128, "width": width}


def _build_static_model(observations: Observations) -> tuple[Array, Periods, Hierarchy]:
    counts, coverage, nests, gamma = observations
    period_count = len(coverage)
    features = jnp.zeros((period_count, 0, nests.targets))
    periods = Periods(coverage, features, None, drift_basis=jnp.zeros((period_count, 0)))
    known_gamma = jnp.full(nests.count, jnp.nan) if gamma is None else gamma
    return counts, periods, Hierarchy.from_counts(counts, periods, nests, known_gamma)


def _fit_run(observations: Observations, _: None) -> tuple[Estimate, Mode]:
    counts, periods, hierarchy = _build_static_model(observations)
    is_invalid = observations.has_invalid_input()
    state = find_mode(counts, periods, hierarchy, ~is_invalid)
    status = select_first_failure(
        (is_invalid, Status.BAD_INPUT), (~state.converged, Status.NOT_CONVERGED)
    )
    estimate = hierarchy.compute_coefficients(state.mode.params)
    model = NestedLogit.build_unchecked(estimate.w, estimate.c, estimate.gamma, observations.nests)
    on_bound = hierarchy.find_gamma_on_bound(state.mode.params)
    return Estimate.from_model(model, status, on_bound), state.mode


class _PosteriorEvidence(Evidence):
    """Error bars from draws with a fixed key, so that they are the same at every call."""

    nests: Nests
    gamma: Any
    mode: Mode

    def _map_draws(
        self, summarize: Any, draw_count: int, fit: Fit, keys: Any, z: Any = None
    ) -> Parameters:
        observations = Observations(self.counts, self.coverage, self.nests, self.gamma)
        keys = expand_batch_rank(jax.random.key_data(keys), 1, observations.batch_rank)
        arguments = (summarize, draw_count, z), self.mode, fit.ok, keys
        return observations.map_runs(_summarize_draws, *arguments, **_get_size_hints(observations))

    def sample_draws(self, fit: Fit, key: PRNGKeyArray, draw_count: int) -> NestedLogit:
        request = f"{draw_count:,} draws of {fit.model.w.size:,} slopes"
        require_memory(request, 8 * draw_count * fit.model.w.size, "ask for fewer")
        keys = jax.random.split(key, fit.status.shape)
        draws = self._map_draws(_keep_draws, draw_count, fit, keys)
        w, c, gamma = (jnp.moveaxis(x, -2, 0) for x in draws)
        return NestedLogit.build_unchecked(w, c, gamma, self.nests)

    def compute_variances(self, fit: Fit) -> Parameters:
        draw_count = choose_draw_count(self.nests.targets)
        return self._map_draws(_compute_variance, draw_count, fit, jax.random.key(0))

    def compute_interval(self, fit: Fit, z: Float[Array, ""]) -> tuple[Parameters, Parameters]:
        draw_count = choose_draw_count(self.nests.targets)
        quantiles = self._map_draws(_compute_quantiles, draw_count, fit, jax.random.key(0), z)
        low, high = zip(*(jnp.unstack(x, axis=-2) for x in quantiles), strict=True)
        return Parameters(*low), Parameters(*high)


def _keep_draws(draws: Array, _: None) -> Array:
    return draws


def _compute_variance(draws: Array, _: None) -> Array:
    return (draws - draws[0]).var(0)  # Exactly 0 for a γ that is known.


def _compute_quantiles(draws: Array, z: Array) -> Array:
    return jnp.quantile(draws, jax.scipy.special.ndtr(jnp.stack([-z, z])), axis=0)


def _summarize_draws(
    observations: Observations, shared: Any, mode: Mode, ok: Array, key_data: Array
) -> Parameters:
    summarize, draw_count, z = shared
    posterior = Posterior.from_hyperparameters(
        *_build_static_model(observations), mode.hyperparameters
    )
    key, expansion = jax.random.wrap_key_data(key_data), posterior.expand_loss(mode.params)
    precision = expansion.factor_precision(False)
    draws = sample_coefficients(key, posterior, mode.params, expansion, precision, draw_count)
    summary = Parameters(*(summarize(x, z) for x in (draws.w, draws.c, draws.gamma)))
    return mask_failed_runs(summary, ok)
