"""Draws of the attacker from a normal approximation to the pooled posterior.

The likelihood is nearly normal in (w, c, μ), where the inverted model is linear. In θ it is flat
along curves, such as constant w̄ + μ·z, which a normal draw of θ would leave. So a normal deviation
δ is applied through the derivative of the coefficients. It gives η′ = clip(η + δη), and the
coefficients follow their regression on η as far as μ′ = exp(−η′) requires:

    coefficients += δ + Cov(coefficients, η)·Cov(η)⁻¹·(1 − μ′/μ − δη).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from nljax._backend.device import get_cache_size
from nljax.estimators.pooling.hierarchy import ETA_BOUNDS, Coefficients
from nljax.estimators.pooling.posterior import INFINITE_PRECISION, Expansion, Posterior, Precision
from nljax.numerics.linear import Cholesky

_MAX_EXPLICIT_SIZE = 256
"""Up to this many coefficients, a solve for each gives their covariance. That is fewer solves than
`choose_draw_count` draws would take."""

_MAX_CENTRE_SHIFT = 3.0
"""In standard deviations. Where γ = 1 binds, δ is centred on the Newton step beyond the bound, so
that more draws are clipped to it. Further out, that step would distort the other nests' γ."""

_ATOM_WIDTH = 0.6
"""In standard deviations: a draw of η below this becomes 0, as far as the counts determine η. The
prior has an atom at γ = 1, and with clipping alone too few draws have every γ there at once.
It is the only width tried, and was checked by the coverage of intervals at and near γ = 1."""


def choose_draw_count(target_count: int) -> int:
    """Enough to give a deviation to 2%, or with thousands of targets to 6%, in flat memory."""
    return int(np.clip(2**20 // target_count // 2 * 2, 256, 2048))


class _Sampler(NamedTuple):
    """Of the vector of R numbers that holds the coefficients, and then η."""

    sample_deviation: Callable[[PRNGKeyArray], Array]
    regress_on_eta: Callable[[Array], Array]
    entries_per_draw: int


def sample_coefficients(
    key: PRNGKeyArray,
    posterior: Posterior,
    mode: Float[Array, " P"],
    expansion: Expansion,
    precision: Precision,
    draw_count: int,
) -> Coefficients:
    """Antithetic pairs, which halve the noise in a mean."""
    hierarchy, nest_count = posterior.hierarchy, posterior.hierarchy.nests.count

    def compute_outputs(params: Array) -> tuple[Coefficients, Array]:
        return hierarchy.compute_coefficients(params), params[-nest_count:]

    _, unravel = ravel_pytree(compute_outputs(mode))
    estimate, differential = jax.linearize(lambda p: ravel_pytree(compute_outputs(p))[0], mode)
    if len(estimate) <= _MAX_EXPLICIT_SIZE:
        sampler = _build_explicit_sampler(precision, differential, mode, nest_count)
    else:
        sampler = _build_implicit_sampler(posterior, expansion, precision, differential, mode)
    step = -precision.solve(expansion.gradient)
    distance = jnp.sqrt(abs(step @ expansion.gradient))
    centre = differential(step) * _MAX_CENTRE_SHIFT / jnp.maximum(distance, _MAX_CENTRE_SHIFT)

    variance = precision.compute_variances()[-nest_count:]
    determined = 1 - variance / posterior.get_prior().compute_variances()[-nest_count:]
    atom_width = _ATOM_WIDTH * determined * jnp.sqrt(variance)

    def apply_deviation(deviation: Float[Array, " R"]) -> Coefficients:
        eta, eta_deviation = mode[-nest_count:], deviation[-nest_count:]
        new_eta = jnp.clip(eta + eta_deviation, *ETA_BOUNDS)
        new_eta = jnp.where(new_eta < atom_width, 0, new_eta)
        shift = hierarchy.learns_gamma * (-jnp.expm1(eta - new_eta) - eta_deviation)
        draw, _ = unravel(estimate + deviation + sampler.regress_on_eta(shift))
        return draw._replace(gamma=hierarchy.compute_gamma(new_eta)[hierarchy.merged_index])

    def sample_pair(key: PRNGKeyArray) -> Coefficients:
        signs = jnp.array([[1], [-1]])
        return jax.vmap(apply_deviation)(centre + signs * sampler.sample_deviation(key))

    keys = jax.random.split(key, -(-draw_count // 2))
    batch_size = choose_batch_size(len(keys), sampler.entries_per_draw)
    pairs = lax.map(sample_pair, keys, batch_size=batch_size)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:draw_count], pairs)


def _build_explicit_sampler(
    precision: Precision, differential: Callable[[Array], Array], mode: Array, nest_count: int
) -> _Sampler:
    """From the covariance J·Λ⁻¹·Jᵀ, which is singular: the last c is 0, for one."""
    jacobian = jax.jacrev(differential)(mode)
    covariance = jax.vmap(precision.solve)(jacobian) @ jacobian.T
    deviation = jnp.sqrt(abs(covariance.diagonal()))
    scale = jnp.where(deviation > 0, deviation, 1)
    eigenvalues, eigenvectors = jnp.linalg.eigh(covariance / scale / scale[:, None])
    # The symmetric root does not depend on the eigenvectors' signs, which rounding decides.
    root = eigenvectors * jnp.sqrt(jnp.maximum(eigenvalues, 0)) @ eigenvectors.T * deviation
    with_eta = covariance[-nest_count:]
    slopes = jnp.linalg.solve(with_eta[:, -nest_count:], with_eta)
    return _Sampler(
        lambda key: jax.random.normal(key, scale.shape, jnp.float32) @ root,
        lambda shift: shift @ slopes,
        len(scale),
    )


def _build_implicit_sampler(
    posterior: Posterior,
    expansion: Expansion,
    precision: Precision,
    differential: Callable[[Array], Array],
    mode: Array,
) -> _Sampler:
    sample_params = build_param_sampler(posterior, mode, precision)
    conditional_precision = expansion.factor_precision(True)

    def regress_on_eta(shift: Float[Array, " G"]) -> Float[Array, " R"]:
        rhs = jnp.pad(INFINITE_PRECISION * shift, (len(mode) - len(shift), 0))
        return differential(conditional_precision.solve(rhs))

    size = mode.size if isinstance(precision, Cholesky) else posterior.counts.size
    return _Sampler(lambda key: differential(sample_params(key)), regress_on_eta, size)


def build_param_sampler(
    posterior: Posterior, mode: Float[Array, " P"], precision: Precision
) -> Callable[[PRNGKeyArray], Array]:
    """Return a function that draws from the normal distribution with precision Λ and mean 0.

    Elimination gives no square root of Λ. But Λ⁻¹·g has the covariance Λ⁻¹ if g has Λ, as does
    the gradient of a log-posterior with normal noise for counts and for the prior's mean.
    """
    if isinstance(precision, Cholesky):
        root = precision.compute_inverse_root()
        return lambda key: jax.random.normal(key, mode.shape) @ root
    log_probs, weigh_scores = jax.vjp(lambda p: posterior.log_probs(p, posterior.periods), mode)
    noise_scale = jnp.sqrt(posterior.counts.sum(1, keepdims=True) * jnp.exp(log_probs))

    def sample_params(key: PRNGKeyArray) -> Array:
        noise = jax.random.normal(key, (mode.size + log_probs.size,), jnp.float32).astype(float)
        (gradient,) = weigh_scores(noise_scale * noise[mode.size :].reshape(log_probs.shape))
        return precision.solve(gradient + posterior.get_prior().apply_root(noise[: mode.size]))

    return sample_params


def choose_batch_size(count: int, entries_each: int) -> int:
    """The largest divisor of `count` that fits the cache. A remainder would compile again."""
    maximum = max(min(get_cache_size() // entries_each, count), 1)
    return max(size for size in range(1, maximum + 1) if count % size == 0)
