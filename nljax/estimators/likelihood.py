"""The multinomial log-likelihood of any attacker."""

from __future__ import annotations

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend.compilation import use_tracing_config
from nljax.checks import Numbers
from nljax.choice.attacker import Attacker, compute_log_probs, get_batch_shape, require_attacker
from nljax.choice.model import is_nested_logit
from nljax.estimators.batches import map_tables

_EXP_REMAINDER_SERIES = 1 / np.array([5040, 720, 120, 24, 6, 2])
"""(eᵈ − 1 − d)/d² as a series in d, from the highest power down."""

_SERIES_RANGE = 0.02
"""Below this |d| the series is accurate to 14 digits, and above it the subtraction is to 12."""


@use_tracing_config()
def log_likelihood(
    model: Attacker, counts: Annotated[Numbers, "*batch K N"], coverage: Any
) -> Float[Array, "..."]:
    """Σ counts·log D over coverages and targets, without the multinomial coefficient.

    It is pure and differentiable, so it works with optax or blackjax. A batch of counts
    broadcasts with a batch of attackers.

    Examples:
        >>> import nljax as nl
        >>> coin = nl.NestedLogit(w=[0, 0], c=[0, 0], gamma=1, nests=[0, 1])
        >>> print(nl.log_likelihood(coin, [[3, 1]], [[0.5, 0.5]]) / jnp.log(2))
        -4.0
    """
    model = require_attacker(model, "log_likelihood")
    log_probs = compute_log_probs(
        model, coverage if is_nested_logit(model) else checks.copy_as_arrays(coverage)
    )
    table_shape = log_probs.shape[len(get_batch_shape(model)) :][-2:]
    counts = checks.check_counts(counts, table_shape)
    checks.broadcast_batch_shapes(model=log_probs.shape, counts=counts.shape)
    return weight_log_probs(counts, log_probs).sum(range(-len(table_shape), 0))


def weight_log_probs(counts: Any, log_probs: Float[Array, "..."]) -> Float[Array, "..."]:
    """counts·log D, with 0·(−∞) = 0 for an empty cell whose probability is 0."""
    return counts * jnp.where((counts == 0) & (log_probs == -jnp.inf), 0, log_probs)


def compute_run_log_likelihoods(model: Any, counts: Any, coverage: Any) -> Float[Array, "..."]:
    """Each run's attacker on that run's counts. All arrays have the same number of batch axes."""
    cells = counts.shape[-2] * counts.shape[-1]
    return map_tables(_evaluate_run, None, (model, counts, coverage), counts.shape, cells=cells)


def _evaluate_run(_: None, run: tuple[Attacker, Array, Any]) -> Float[Array, ""]:
    model, counts, coverage = run
    return weight_log_probs(counts, model.log_probs(coverage)).sum()


def compute_deviance(
    counts: Float[Array, "K N"], attacks: Float[Array, "K 1"], log_probs: Float[Array, "K N"]
) -> Float[Array, ""]:
    """Σ n·log(n / expected): the saturated model's log-likelihood minus this model's.

    With d = log(expected / n) it is Σ n·(eᵈ − 1 − d), whose terms are small where the fit is good.
    The log-likelihood itself would lose all its decimals at 10¹² attacks.
    """
    is_nonzero = counts > 0
    d = jnp.where(is_nonzero, log_probs, 0) - jnp.log(jnp.where(is_nonzero, counts / attacks, 1))
    series = counts * d**2 * jnp.polyval(_EXP_REMAINDER_SERIES, d)
    direct = attacks * jnp.exp(log_probs) - counts * (1 + d)
    return jnp.where(is_nonzero & (jnp.abs(d) < _SERIES_RANGE), series, direct).sum()
