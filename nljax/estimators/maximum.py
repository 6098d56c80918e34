"""One run's maximum-likelihood estimate: the search, its status, and its implicit derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from nljax.estimators.bounds import Box
from nljax.estimators.fit import Status, select_first_failure
from nljax.estimators.problem import Problem
from nljax.estimators.search import SearchResult, SearchSettings
from nljax.estimators.stalls import is_diverging
from nljax.estimators.starts import run_multistart
from nljax.numerics.implicit import Minimum, attach_implicit_derivative, stop_gradients


class Maximum(NamedTuple):
    params: Float[Array, " P"]
    status: Integer[Array, ""]
    loss: Float[Array, ""]
    step: Float[Array, " P"]
    """If there is no maximum, the direction of divergence."""


def find_maximum(
    problem: Problem,
    box: Box,
    settings: SearchSettings,
    start: Float[Array, " P"] | None = None,
    known_failure: Integer[Array, ""] | int = Status.OK,
    *,
    unique: bool = True,
    search: Callable[..., SearchResult] = run_multistart,
) -> Maximum:
    """The best maximum within the box. A run with a `known_failure` is not searched.

    With `unique=False`, a singular maximum is accepted, and flat directions stay at their start.
    """
    is_valid = jnp.asarray(known_failure == Status.OK)
    fixed_problem, fixed_box, fixed_start = stop_gradients((problem, box, start))
    best = search(fixed_problem, fixed_box, settings, fixed_start, is_valid)
    singular = best.singular & unique
    status = select_first_failure(
        (~jnp.isfinite(best.loss) & ~jnp.isfinite(best.step).all(), Status.NOT_FINITE),
        (is_diverging(fixed_problem, best, singular), Status.NO_MAXIMUM),
        (~best.converged, Status.NOT_CONVERGED),
        (singular, Status.SINGULAR),
    )
    status = jnp.where(is_valid, status, known_failure).astype(jnp.int32)

    # The last step is already computed, and gains a few digits.
    params = fixed_box.clip(best.params + jnp.where(best.converged, best.step, 0))
    mu = fixed_box.get_mu(params)
    optimality = _Optimality(problem, box, mu == fixed_box.low, mu == fixed_box.high)
    return Maximum(attach_implicit_derivative(optimality, params), status, best.loss, best.step)


def find_never_attacked(counts: Any) -> Any:
    """The likelihood increases monotonically as such a target's constant goes to −∞."""
    return counts.sum(0) == 0


class _Optimality(Minimum):
    problem: Problem
    box: Box
    at_low: Bool[Array, " G"]
    at_high: Bool[Array, " G"]

    def compute_gradient(self, x: Float[Array, " P"]) -> Float[Array, " P"]:
        return jax.grad(self.problem.compute_loss)(x)

    def project_onto_constraints(self, x: Float[Array, " P"]) -> Float[Array, " P"]:
        # A parameter that only fixes a convention, such as a reference constant, has no tangent.
        is_free = self.problem.find_free_params(len(x), jnp.zeros_like(self.at_low))
        x = jnp.where(is_free, x, lax.stop_gradient(x))
        mu = self.box.get_mu(x)
        mu = jnp.select([self.at_low, self.at_high], [self.box.low, self.box.high], mu)
        return self.box.replace_mu(x, mu)

    def build_preconditioner(self, x: Float[Array, " P"]) -> Callable[[Array], Array]:
        solve, held = self.problem.linearize(x).solve, self.at_low | self.at_high
        return lambda rhs: solve(rhs, held, jnp.zeros(len(held))).direction
