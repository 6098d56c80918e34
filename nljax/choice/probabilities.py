"""The nested logit's choice probabilities: the paper's equations 1 to 3."""

from __future__ import annotations

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from nljax import checks
from nljax._backend.compilation import cached_jit
from nljax.checks import Numbers
from nljax.choice.nests import Gamma, Nests, check_gamma


class Choice(NamedTuple):
    log_probs: Float[Array, "*rest N"]
    log_nest_probs: Float[Array, "*rest G"]
    inclusive: Float[Array, "*rest G"]
    """Each nest's inclusive value I, the logsumexp of its γu."""


class WithinNestChoice(NamedTuple):
    """The choice within each nest, where log D(t|τ) = shifted − log_sum."""

    shifted: Float[Array, "*rest N"]
    log_sum: Float[Array, "*rest G"]
    inclusive: Float[Array, "*rest G"]
    is_empty: Bool[Array, "*rest G"]
    """Nests with no available target, whose inclusive value is set to 0."""


def nested_log_probs(
    utility: Annotated[Numbers, "... N"],
    gamma: Gamma,
    nests: Nests | Numbers,
    available: Annotated[Numbers, "... N"] | None = None,
) -> Float[Array, "... N"]:
    """The nested logit's log-probabilities, for arbitrary utilities.

    With I = logsumexp(γu) over a nest, log D = γu − I + log softmax(I/γ). The leading axes of all
    arguments broadcast together. A target that is not `available`, or whose utility is −∞, gets −∞.

    Examples:
        >>> print(jnp.exp(nested_log_probs([0, 0, 0], [2, 1], [0, 0, 1])).round(3))
        [0.293 0.293 0.414]
    """
    structure, gamma = Nests.of(nests), check_gamma(gamma, nests)
    utility = checks.as_numeric_array("utility", utility).astype(float)
    checks.check_last_axis("utility", utility, structure.targets, "target")
    mask = jnp.asarray(True if available is None else available, bool)
    checks.broadcast_batch_shapes(
        utility=utility.shape, gamma=(*gamma.shape[:-1], 1), available=mask.shape
    )
    return _compute_log_probs(utility, gamma, structure, mask)


@cached_jit()
def _compute_log_probs(utility: Array, gamma: Array, nests: Nests, available: Array) -> Array:
    available &= utility != -jnp.inf
    # Mask the utility before scaling it, or the derivative in γ would contain 0·∞.
    scaled = nests.spread(gamma) * jnp.where(available, utility, 0)
    return compute_choice(scaled, 1 / gamma, nests, available=available).log_probs


def compute_choice(
    scaled_utility: Float[Array, "... N"],
    mu: Float[Array, "... G"],
    nests: Nests,
    *,
    nest_constant: Float[Array, "... G"] | float = 0.0,
    available: Bool[Array, "..."] | None = None,
) -> Choice:
    """Log-probabilities from γu and μ = 1/γ, in which the model is smooth through μ = 0.

    Targets that are not available, and nests with no available target, get −∞.
    """
    shifted, log_sum, inclusive, is_empty = compute_within_nests(scaled_utility, nests, available)
    value = jnp.where(is_empty, -jnp.inf, nest_constant + mu * inclusive)
    log_nest_probs = jax.nn.log_softmax(value)
    return Choice(shifted + nests.spread(log_nest_probs - log_sum), log_nest_probs, inclusive)


def compute_log_sum(choice: Choice, mu: Float[Array, "... G"]) -> Float[Array, "..."]:
    """The top-level inclusive value: logsumexp(μ·I) over nests with an available target."""
    return jax.nn.logsumexp(mu * choice.inclusive, -1, where=choice.log_nest_probs > -jnp.inf)


def compute_within_nests(
    scaled_utility: Float[Array, "... N"], nests: Nests, available: Bool[Array, "..."] | None
) -> WithinNestChoice:
    if available is not None:
        scaled_utility = jnp.where(available, scaled_utility, -jnp.inf)
    maximum = nests.max(lax.stop_gradient(scaled_utility))
    is_empty = maximum == -jnp.inf
    maximum = jnp.where(is_empty, 0, maximum)
    # Subtracting `maximum` and `log_sum` separately keeps log D exact when γu is huge.
    shifted = scaled_utility - nests.spread(maximum)
    log_sum = jnp.log(nests.sum(jnp.exp(shifted)) + is_empty)
    return WithinNestChoice(shifted, log_sum, maximum + log_sum, is_empty)
