"""The Laplace approximation to the posterior of a quantal follower's φ = rationality·θ.

Reply b to strategy x has probability softmax_b(xᵀM_b·φ), so the log-likelihood is concave. With a
normal prior, Newton's method finds the posterior's mode, and its curvature gives the covariance.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax.dynamic.game import Game
from nljax.numerics.linear import Cholesky

_BUFFER_SIZE = 80
"""The number of recent policies whose replies are used. Earlier ones usually hold 10⁻⁴ of them."""

_MIN_PRIOR_STD, _PRIOR_GROWTH = 50.0, 10.0
"""Each entry of standardized φ has the prior standard deviation max(50, 10·√replies), so that a
rational follower's φ can grow. Of the factors 1, 3 and 10, 10 had the lowest regret against one."""

_MAX_STEPS, _TOLERANCE = 60, 1e-2
"""Newton's method stops within a tenth of a standard error of the mode."""


class Posterior(NamedTuple):
    mode: Float[Array, " p"]
    root: Float[Array, "p p"]
    """The covariance is rootᵀ·root."""
    strategies: Float[Array, "n buffer S"]
    counts: Float[Array, "m buffer S"]
    policy_count: Int[Array, ""]

    @classmethod
    def from_prior(cls, game: Game) -> "Posterior":
        (n, m, p), rows = game.features.shape, (_BUFFER_SIZE, sum(game.layers))
        buffers = jnp.zeros((n, *rows)), jnp.zeros((m, *rows))
        return cls(jnp.zeros(p), _MIN_PRIOR_STD * jnp.eye(p), *buffers, jnp.zeros((), int))

    def add_replies(
        self,
        features: Float[Array, "n m p"],
        strategy: Float[Array, "S n"],
        counts: Float[Array, "S m"],
    ) -> "Posterior":
        slot = self.policy_count % _BUFFER_SIZE
        strategies = self.strategies.at[:, slot].set(strategy.T)
        counts = self.counts.at[:, slot].set(counts.T)
        mixed = jnp.einsum("nr,nmp->pmr", lax.collapse(strategies, 1), features)
        prior_std = jnp.maximum(_MIN_PRIOR_STD, _PRIOR_GROWTH * jnp.sqrt(counts.sum()))
        best = _find_mode(_Objective(mixed, lax.collapse(counts, 1), prior_std), self.mode)
        return Posterior(best.phi, best.root, strategies, counts, self.policy_count + 1)


class _Iterate(NamedTuple):
    phi: Float[Array, " p"]
    loss: Float[Array, ""]
    root: Float[Array, "p p"]
    whitened_gradient: Float[Array, " p"]
    """`root @ gradient`, whose squared norm is Newton's decrement."""


class _Objective(NamedTuple):
    features: Float[Array, "p m rows"]
    """xᵀM_b, for each policy and state."""
    counts: Float[Array, "m rows"]
    prior_std: Float[Array, ""]

    def evaluate_at(self, phi: Float[Array, " p"]) -> _Iterate:
        logits = (self.features * phi[:, None, None]).sum(0)
        logits -= logits.max(0)
        weights = jnp.exp(logits)
        probs, visits = weights / weights.sum(0), self.counts.sum(0)
        loss = visits @ jnp.log(weights.sum(0)) - (self.counts * logits).sum()
        centred = self.features - (probs * self.features).sum(1, keepdims=True)
        gradient = -lax.collapse(centred, 1) @ self.counts.ravel() + phi / self.prior_std**2
        scores = lax.collapse(jnp.sqrt(probs * visits) * centred, 1)
        curvature = scores @ scores.T
        # The second term keeps the Hessian definite under rounding where only the prior curves it.
        ridge = 1 / self.prior_std**2 + 1e-13 * curvature.diagonal()
        root = Cholesky.from_matrix(curvature + jnp.diag(ridge)).compute_inverse_root()
        return _Iterate(phi, loss + phi @ phi / (2 * self.prior_std**2), root, root @ gradient)


class _NewtonState(NamedTuple):
    step_count: Int[Array, ""]
    step_size: Float[Array, ""]
    best: _Iterate


def _find_mode(objective: _Objective, start: Float[Array, " p"]) -> _Iterate:
    """Damped Newton. A step that does not lower the loss is retried at a quarter of its size."""

    def should_continue(state: _NewtonState) -> Bool[Array, ""]:
        step_count, _, best = state
        unconverged = best.whitened_gradient @ best.whitened_gradient > _TOLERANCE
        return (step_count == 0) | (unconverged & (step_count < _MAX_STEPS))

    def take_step(state: _NewtonState) -> _NewtonState:
        step_count, step_size, best = state
        trial = objective.evaluate_at(best.phi - step_size * (best.whitened_gradient @ best.root))
        improved = trial.loss < best.loss
        step_size = jnp.where(improved, jnp.minimum(4 * step_size, 1), step_size / 4)
        return _NewtonState(step_count + 1, step_size, optax.tree.where(improved, trial, best))

    initial = _Iterate(start, jnp.array(jnp.inf), jnp.eye(len(start)), jnp.zeros_like(start))
    state = _NewtonState(jnp.array(0), jnp.ones(()), initial)
    return lax.while_loop(should_continue, take_step, state).best
