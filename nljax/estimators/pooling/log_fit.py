"""One log's pooled fit with all that a table may ask for: shared features, and sandwich errors."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from nljax._backend.compilation import cached_jit
from nljax.choice.nests import Nests
from nljax.choice.probabilities import compute_log_sum
from nljax.estimators.pooling.draws import choose_batch_size, choose_draw_count, sample_coefficients
from nljax.estimators.pooling.hierarchy import Coefficients, Hierarchy, Periods
from nljax.estimators.pooling.hyperparameters import RoundState, find_mode
from nljax.estimators.pooling.posterior import Mode, Posterior, Precision
from nljax.estimators.pooling.prevention import PeriodEffects
from nljax.estimators.standard_errors import Clusters


class ModelOptions(NamedTuple):
    """The last arguments of `Hierarchy.from_counts`."""

    known_gamma: Float[Any, " G"]
    has_target_slopes: Any
    has_constants: Any
    forecast_basis: Float[Any, " M"]


class Uncertainty(NamedTuple):
    draws: Coefficients
    robust: Coefficients
    """With `clustered`, the sandwich variances."""
    clustered: Coefficients | None
    mean_slope_variance: Float[Any, ""]
    parameter_count: Float[Any, ""]
    """The effective number: the sum of the fractions that the counts decide."""
    slopes_determined: Float[Any, ""]
    """That fraction, on average over the targets' own slopes."""
    gamma_determined: Float[Any, " G"]


class PooledFit(NamedTuple):
    estimate: Coefficients
    log_probs: Float[Any, "K N"]
    spreads: Float[Any, " 3"]
    """Of z, α and a."""
    dispersion: Float[Any, ""]
    period_effects: PeriodEffects
    converged: Any
    uncertainty: Any = None
    """An `Uncertainty`, if that was asked for."""


def fit_pooled(
    counts: Float[np.ndarray, "K N"],
    periods: Periods,
    nests: Nests,
    options: ModelOptions,
    clusters: Clusters | None,
    with_errors: bool = True,
) -> PooledFit:
    numpy_options = jax.tree.map(np.asarray, options)
    hierarchy, state, fit = _estimate_mode(counts, periods, nests, numpy_options)
    if with_errors:
        arguments = counts, periods, hierarchy, state.mode, *(clusters or (None, 0))
        fit = fit._replace(uncertainty=_compute_uncertainty(*arguments))
    return jax.device_get(fit)


@cached_jit(passes=2**12)
def _estimate_mode(
    counts: Array, periods: Periods, nests: Nests, options: ModelOptions
) -> tuple[Hierarchy, RoundState, PooledFit]:
    hierarchy = Hierarchy.from_counts(counts, periods, nests, *options)
    state = find_mode(counts, periods, hierarchy)
    params, hyperparameters = state.mode
    posterior = Posterior.from_hyperparameters(counts, periods, hierarchy, hyperparameters)
    fit = PooledFit(
        estimate=hierarchy.compute_coefficients(params),
        log_probs=posterior.log_probs(params, periods),
        spreads=hyperparameters.spreads,
        dispersion=hyperparameters.dispersion,
        period_effects=_compute_period_effects(hierarchy, params, periods),
        converged=state.converged,
    )
    return hierarchy, state, fit


def _compute_period_effects(hierarchy: Hierarchy, params: Array, periods: Periods) -> PeriodEffects:
    mu = 1 / hierarchy.compute_gamma(hierarchy.unpack_params(params).eta)
    mean_coverage = jnp.broadcast_to(hierarchy.mean_coverage, periods.coverage.shape)
    choice = hierarchy.compute_choice(params, periods)
    baseline = hierarchy.compute_choice(params, periods._replace(coverage=mean_coverage))
    log_detection = 0 if periods.log_detection is None else periods.log_detection
    exposure = jnp.exp(choice.log_probs + log_detection).sum(1)
    return PeriodEffects(compute_log_sum(choice, mu) - compute_log_sum(baseline, mu), exposure)


@cached_jit(passes=2**10)
def _compute_uncertainty(
    counts: Array,
    periods: Periods,
    hierarchy: Hierarchy,
    mode: Mode,
    period_cluster: Array | None,
    cluster_count: int,
) -> Uncertainty:
    params, hyperparameters = mode
    posterior = Posterior.from_hyperparameters(counts, periods, hierarchy, hyperparameters)
    expansion = posterior.expand_loss(params)
    precision, draw_count = expansion.factor_precision(False), choose_draw_count(counts.shape[1])
    fractions = posterior.compute_determined_fractions(precision)
    determined = hierarchy.unpack_params(fractions)
    sandwich = functools.partial(_compute_sandwich, posterior, mode, precision)
    clusters = None if period_cluster is None else Clusters(period_cluster, cluster_count)
    return Uncertainty(
        draws=sample_coefficients(
            jax.random.key(0), posterior, params, expansion, precision, draw_count
        ),
        robust=sandwich(None),
        clustered=None if clusters is None else sandwich(clusters),
        mean_slope_variance=(1 - determined.common[0]) * hyperparameters.mean_slope_spread**2,
        parameter_count=fractions.sum(),
        slopes_determined=determined.per_target[0].mean(),
        gamma_determined=determined.eta[hierarchy.merged_index],
    )


def _compute_sandwich(
    posterior: Posterior, mode: Mode, precision: Precision, clusters: Clusters | None
) -> Coefficients:
    """The diagonal of Λ⁻¹·(B + the prior's precision)·Λ⁻¹, with B as in `standard_errors`.

    That is the variance of a linear map of standard normal noise: one number for each cell or
    cluster, and one for each parameter. Its rows give the variances exactly. With many targets,
    fewer random columns estimate them, as well as the draws do the posterior's.
    """
    params, counts, hierarchy = mode.params, posterior.counts, posterior.hierarchy
    _, weigh_scores = jax.vjp(lambda p: posterior.log_probs(p, posterior.periods), params)
    estimate, unravel = ravel_pytree(hierarchy.compute_coefficients(params))
    _, differential = jax.linearize(
        lambda p: ravel_pytree(hierarchy.compute_coefficients(p))[0], params
    )

    def compute_noisy_gradient(noise: Array) -> Array:
        prior_noise, count_noise = jnp.split(noise, [len(params)])
        if clusters is None:
            weights = jnp.sqrt(counts / mode.hyperparameters.dispersion)
            weights *= count_noise.reshape(counts.shape)
        else:
            weights = counts * count_noise[clusters.period_cluster, None]
        return weigh_scores(weights)[0] + posterior.get_prior().apply_root(prior_noise)

    noise = jnp.zeros(len(params) + (counts.size if clusters is None else clusters.cluster_count))
    probe_count = choose_draw_count(counts.shape[1]) // 2
    if len(estimate) <= probe_count:
        pull_back = jax.linear_transpose(differential, params)
        to_noise = jax.linear_transpose(compute_noisy_gradient, noise)

        def compute_variance(index: Array) -> Array:
            (row,) = pull_back(jax.nn.one_hot(index, len(estimate)))
            return (to_noise(precision.solve(row))[0] ** 2).sum()

        batch_size = choose_batch_size(len(estimate), len(noise))
        return unravel(lax.map(compute_variance, jnp.arange(len(estimate)), batch_size=batch_size))

    def add_probe(index: Array, squares: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(1), index)
        gradient = compute_noisy_gradient(jax.random.rademacher(key, noise.shape, float))
        return squares + differential(precision.solve(gradient)) ** 2

    return unravel(lax.fori_loop(0, probe_count, add_probe, jnp.zeros_like(estimate)) / probe_count)
