"""Derivatives of an optimum, by the implicit function theorem.

Differentiating a search's steps gives the derivative of the steps, not of their limit. But a
minimum x(θ) of f satisfies Π·∇f(x, θ) = 0, where Π projects onto the directions that no active
constraint forbids. So a change dθ, which moves the constraints and x with them by dx₀, gives

    dx = dx₀ − (ΠHΠ)⁺·Π·(H·dx₀ + ∂∇f/∂θ·dθ),      H = ∇²f.

The system is solved by conjugate gradients, which needs only products with H. The minimum value
needs no solve: df = ∂f/∂θ·dθ + ∇f·dx₀ (the envelope theorem), even where ΠHΠ is singular.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_LinearMap = Callable[[Array], Array]

# For the squared residual relative to its initial value: where CG stops, and the maximum accepted.
_TOLERANCE, _MAX_RESIDUAL = 1e-24, 1e-14
_MAX_ITERATIONS = 1000

_ROUNDING_TOLERANCE = 16 * 2.0**-52
"""Absolute tolerance on a residual entry, relative to that entry of the unprojected right-hand
side. It allows a few ulps for the rounding error of the projection."""


class Minimum(eqx.Module):
    """A constrained problem, linearized at its minimum. Its floating-point leaves are θ."""

    @abc.abstractmethod
    def compute_gradient(self, x: Float[Array, " P"]) -> Float[Array, " P"]: ...

    @abc.abstractmethod
    def project_onto_constraints(self, x: Float[Array, " P"]) -> Float[Array, " P"]:
        """The orthogonal projection onto the active constraints, whose derivative in x is Π."""

    @abc.abstractmethod
    def build_preconditioner(self, x: Float[Array, " P"]) -> _LinearMap:
        """A symmetric map that is roughly the inverse of H."""


def stop_gradients(tree: Any) -> Any:
    """For the arguments of the search, whose steps must not be differentiated."""
    arrays, others = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.stop_gradient(arrays), others)


@eqx.filter_custom_jvp
def attach_implicit_derivative(problem: Minimum, x: Float[Array, " P"]) -> Float[Array, " P"]:
    """The minimizer x from any solver, with its implicit derivative, or NaN if none exists."""
    return x


@attach_implicit_derivative.def_jvp
def _implicit_jvp(primals: tuple[Minimum, Array], tangents: Any) -> tuple[Array, Array]:
    (problem, _), d_problem = primals, tangents[0]
    x = attach_implicit_derivative(*primals)  # Called again, for higher derivatives.
    dx0 = _differentiate_at(type(problem).project_onto_constraints, problem, d_problem, x)
    _, d_gradient = eqx.filter_jvp(type(problem).compute_gradient, [problem, x], [d_problem, dx0])
    _, project = jax.linearize(problem.project_onto_constraints, x)
    _, hessian = jax.linearize(problem.compute_gradient, x)
    precondition = stop_gradients(problem).build_preconditioner(lax.stop_gradient(x))
    solver = functools.partial(_solve_projected_cg, project=project, precondition=precondition)
    correction = lax.custom_linear_solve(
        lambda v: project(hessian(project(v))), project(d_gradient), solver, symmetric=True
    )
    return x, dx0 - correction


def _differentiate_at(
    function: Callable[[Any, Array], Array], problem: Minimum, problem_tangent: Any, x: Array
) -> Array:
    """The JVP of function(problem, x) with x held constant."""
    value, tangent = eqx.filter_jvp(lambda p: function(p, x), [problem], [problem_tangent])
    return jnp.zeros_like(value) if tangent is None else tangent


@eqx.filter_custom_jvp
def evaluate_minimum(
    problem: Minimum, x: Float[Array, " P"], *, objective: Callable[[Any, Array], Array]
) -> Float[Array, ""]:
    """objective(problem, x) at the minimum x, differentiated by the envelope theorem."""
    return objective(problem, x)


@evaluate_minimum.def_jvp
def _evaluate_minimum_jvp(
    primals: tuple[Minimum, Array], tangents: Any, *, objective: Callable[[Any, Array], Array]
) -> tuple[Array, Array]:
    (problem, _), d_problem = primals, tangents[0]
    x = attach_implicit_derivative(*primals)  # Higher derivatives depend on dx.
    partial = _differentiate_at(objective, problem, d_problem, x)
    dx0 = _differentiate_at(type(problem).project_onto_constraints, problem, d_problem, x)
    value = evaluate_minimum(*primals, objective=objective)
    return value, partial + problem.compute_gradient(x) @ dx0


class _CgState(NamedTuple):
    iterations: Int[Array, ""]
    solution: Float[Array, " P"]
    residual: Float[Array, " P"]
    direction: Float[Array, " P"]
    squared_norm: Float[Array, ""]
    """rᵀMr, for the residual r and the preconditioner M."""


def _solve_projected_cg(
    matrix: _LinearMap, rhs: Float[Array, " P"], project: _LinearMap, precondition: _LinearMap
) -> Float[Array, " P"]:
    """Projected CG. Unlike JAX's, it measures the residual by M, and so ignores flat directions.

    In reverse mode `rhs` is a cotangent, which may be almost normal to the constraints. Rounding
    errors in that component would dominate rᵀMr, so every residual is projected again (Gould,
    Hribar and Nocedal, 2001).
    """
    residual = project(project(rhs))
    direction = project(precondition(residual))
    start = _CgState(jnp.array(0), jnp.zeros_like(rhs), residual, direction, residual @ direction)

    def has_converged(state: _CgState, relative_tolerance: float) -> Array:
        is_rounding_error = (jnp.abs(state.residual) <= _ROUNDING_TOLERANCE * jnp.abs(rhs)).all()
        return is_rounding_error | (state.squared_norm <= relative_tolerance * start.squared_norm)

    def should_continue(state: _CgState) -> Array:
        can_continue = jnp.isfinite(state.squared_norm) & (state.iterations < _MAX_ITERATIONS)
        return can_continue & ~has_converged(state, _TOLERANCE)

    def take_step(state: _CgState) -> _CgState:
        product = matrix(state.direction)
        step_size = state.squared_norm / (state.direction @ product)
        residual = project(state.residual - step_size * product)
        preconditioned = project(precondition(residual))
        squared_norm = residual @ preconditioned
        direction = preconditioned + squared_norm / state.squared_norm * state.direction
        solution = state.solution + step_size * state.direction
        return _CgState(state.iterations + 1, solution, residual, direction, squared_norm)

    end = lax.while_loop(should_continue, take_step, start)
    return jnp.where(has_converged(end, _MAX_RESIDUAL), end.solution, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def forbid_derivatives(message: str, values: Any) -> Any:
    """The identity, but differentiating it raises `message`, in place of a wrong derivative."""
    return values


@forbid_derivatives.defjvp
def _reject_derivative(message: str, primals: Any, tangents: Any) -> Any:
    raise ValueError(message)
