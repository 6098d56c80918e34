"""Attackers whose number of attacks falls with coverage.

With I the top-level inclusive value and x₀ the baseline coverage, the volume of attacks is

    T(x) = exp(ρ·[I(x) − I(x₀)]).

At ρ = 0 a deterred attack moves elsewhere, and at ρ = 1 it does not happen. The defender's value
is T times the expected payoff, so an attack that does not happen is worth 0.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from nljax._backend.compilation import cached_jit
from nljax.choice.model import NestedLogit, expand_for_coverage
from nljax.choice.probabilities import compute_choice, compute_log_sum


class LogitWithPrevention(NestedLogit):
    """A batch of attackers. `probs` are still the shares of the attacks that happen."""

    prevention: Float[Array, "*batch"]
    baseline_log_sum: Float[Array, "*batch"]
    """I(x₀)."""

    @classmethod
    def from_model(
        cls, model: NestedLogit, prevention: Any, baseline: Any
    ) -> "LogitWithPrevention":
        attackers = cls.build_unchecked(model.w, model.c, model.gamma, model.nests)
        log_sum = _compute_log_sum(model, baseline)
        vars(attackers).update(prevention=prevention, baseline_log_sum=log_sum)
        return attackers

    def compute_volume(self, coverage: Any) -> Float[Array, "..."]:
        """T, with the batch axes before those of the coverages (..., N)."""
        return _compute_volume(self, coverage)


@cached_jit()
def _compute_log_sum(model: NestedLogit, coverage: Array) -> Array:
    w, c, gamma = (expand_for_coverage(x, coverage) for x in (model.w, model.c, model.gamma))
    scaled_utility = model.nests.spread(gamma) * (w * coverage + c)
    return compute_log_sum(compute_choice(scaled_utility, 1 / gamma, model.nests), 1 / gamma)


@cached_jit()
def _compute_volume(model: LogitWithPrevention, coverage: Array) -> Array:
    prevention, baseline = (
        jnp.expand_dims(x, range(1 - coverage.ndim, 0))
        for x in (model.prevention, model.baseline_log_sum)
    )
    return jnp.exp(prevention * (_compute_log_sum(model, coverage) - baseline))
