"""An efficient closed form: generalised least squares on the logarithms of the shares.

With the observed shares for D, and the weights of `information` from the observed counts, it
minimises the sum of squares

    Σ_targets W·(γu − I − log D(t|τ))²  +  Σ_nests M·(k + μ·I − h − log D(τ))².

Here I is a nest's weighted mean of γu − log D(t|τ), which is linear in the parameters. Only the
product μ·I is not, so a Gauss–Newton step is exact while μ is held.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jax.numpy import vecdot
from jaxtyping import Array, Bool, Float

from nljax.checks import Numbers
from nljax.choice.attacker import Attacker
from nljax.choice.model import NestedLogit
from nljax.choice.nests import Gamma, Nests
from nljax.estimators.bounds import (
    GAMMA_BOUNDS,
    SIMULTANEOUS_RATIO,
    Box,
    check_gamma_bounds,
    compute_mu_bounds,
)
from nljax.estimators.fit import Estimate, Fit, Status, select_first_failure
from nljax.estimators.paper.information import SmoothParams
from nljax.estimators.paper.normal_equations import DenseSolver, EliminationSolver, Iterate
from nljax.estimators.paper.observations import Observations
from nljax.estimators.paper.per_target import prefers_elimination
from nljax.estimators.paper.uncertainty import PaperEvidence

_EMPTY_CELL_COUNT = 0.5
"""Haldane's correction, which removes the first-order bias of a count's logarithm."""

_FREE_STEPS, _MAX_STEPS = 2, 5
"""Steps in every run, and in a run that reaches a bound. `_estimate_mu` describes each."""


def gls(
    counts: Annotated[Numbers, "*batch K N"],
    coverage: Annotated[Numbers, "K N"],
    nests: Nests | Numbers | Attacker,
    *,
    gamma: Gamma | None = None,
    gamma_bounds: Annotated[Numbers, "2"] | None = GAMMA_BOUNDS,
) -> Fit:
    """Fit log D(t|τ) = γu − I and log D(τ) = k + I/γ − h, weighting each cell by its attacks.

    With many attacks it is as accurate as `mle`, at a bounded cost that is linear in the targets,
    or in the coverages where those are more.
    Any K ≥ 3 coverages will do, with any attacks under each, and γ stays within `gamma_bounds`.
    An empty cell counts as half an attack, unless the counts are shares: then the run fails.

    Examples:
        >>> import nljax as nl
        >>> model, coverage = nl.examples.two_by_two()
        >>> print(nl.gls(model.probs(coverage), coverage, model.nests).model.gamma.round(6))
        [1.5 2. ]
    """
    data = Observations.from_arguments("gls", counts, coverage, nests, gamma)
    bounds = check_gamma_bounds(gamma_bounds)
    mu_bounds, cells = compute_mu_bounds(bounds), None
    coverage_count, target_count = data.counts.shape[-2:]
    if not prefers_elimination(coverage_count, data.nests):
        cells = max(coverage_count * target_count, (target_count + data.nests.count) ** 2)
    estimate = data.map_runs(fit_least_squares, mu_bounds, cells=cells, entries_per_cell=4)
    return Fit.from_estimate(
        estimate, _FilledEvidence(*data), bounds if data.gamma is None else None
    )


class _FilledEvidence(PaperEvidence):
    def get_adjusted_counts(self) -> Any:
        return _fill_empty_cells(self.counts)


def _fill_empty_cells(counts: Any) -> Float[Array, "... K N"]:
    """A coverage with no attacks at all stays empty, and has no weight."""
    return jnp.where((counts == 0) & (counts.sum(-1, keepdims=True) > 0), _EMPTY_CELL_COUNT, counts)


def fit_least_squares(data: Observations, mu_bounds: Float[Array, " 2"]) -> Estimate:
    nests, box = data.nests, Box.from_gamma(data.nests, data.gamma, mu_bounds)
    objective = _Objective.from_counts(data.coverage, _fill_empty_cells(data.counts), nests)
    if data.gamma is None:
        solution = _estimate_mu(objective, box)
    else:
        solution = objective.solve_step(box.low, 0 * objective.entropy, box.fixed)
    slope, offset = objective.solver.recover_lines(solution.targets)
    w, c = SmoothParams(slope, offset, solution.constant, solution.mu).to_w_and_c(nests)

    # Half an attack is no valid correction for shares, which sum to 1 up to rounding.
    attacks = data.counts.sum(1)
    are_shares = (attacks > 0) & (attacks <= 1 + 1e-6)
    status = select_first_failure(
        (data.has_invalid_input(), Status.BAD_INPUT),
        ((are_shares & (data.counts == 0).any(1)).any(), Status.ZERO_COUNT),
        (solution.singular, Status.SINGULAR),
    )
    gamma = 1 / solution.mu if data.gamma is None else data.gamma
    model = NestedLogit.build_unchecked(w, c - c[-1], gamma, nests)
    return Estimate.from_model(model, status, box.is_on_bound(solution.mu))


class _Objective(NamedTuple):
    solver: EliminationSolver | DenseSolver
    weight: Float[Array, "G K"]
    """M."""
    attacks: Float[Array, "G K"]
    """M, with 0 replaced by 1. Such a coverage has no weight, so its share need only be finite."""
    entropy: Float[Array, "G K"]
    """−Σ D(t|τ)·log D(t|τ), which is I minus the weighted mean of γu."""

    @classmethod
    def from_counts(cls, coverage: Array, counts: Float[Array, "K N"], nests: Nests) -> _Objective:
        weight, log_counts = nests.sum(counts).T, jnp.log(jnp.where(counts > 0, counts, 1))
        attacks = jnp.where(weight > 0, weight, 1)
        mean_log = nests.sum(counts * log_counts) / attacks.T
        y = log_counts - nests.spread(mean_log)
        eliminates = prefers_elimination(len(coverage), nests)
        solver_class = EliminationSolver if eliminates else DenseSolver
        solver = solver_class.from_counts(coverage, counts, y, attacks, nests)
        return cls(solver, weight, attacks, jnp.log(attacks) - mean_log.T)

    def compute_inclusive(self, fit: Iterate) -> Float[Array, "G K"]:
        return self.entropy + self.solver.compute_mean_utility(fit.targets)

    def center_values(self, values: Float[Array, "G K"]) -> Float[Array, "G K"]:
        """Subtract the weighted mean over nests, which h absorbs."""
        return values - (self.weight * values).sum(0) / self.attacks.sum(0)

    def compute_loss(self, fit: Iterate) -> Float[Array, ""]:
        """The sum of squares up to a constant, with each k re-centered for its μ."""
        values = fit.constant[:, None] + fit.mu[:, None] * self.compute_inclusive(fit)
        residual = self.center_values(values - jnp.log(self.attacks))
        residual -= (vecdot(self.weight, residual) / self.weight.sum(1))[:, None]
        across = (self.weight * self.center_values(residual) ** 2).sum()
        return self.solver.sum_within_squares(fit.targets) + across

    def solve_step(self, mu: Array, inclusive: Float[Array, "G K"], held: Array) -> Iterate:
        """Solve the least squares with the product μ·I linearized at `mu` and `inclusive`."""
        # The nest equations regress this on k + I·dμ + μ·s − h.
        response = self.center_values(jnp.log(self.attacks) - mu[:, None] * self.entropy)
        return self.solver.solve_step(mu, inclusive, response, held)


class _State(NamedTuple):
    best: Iterate
    loss: Float[Array, ""]
    """The lowest sum of squares among the restarts from the bounds."""
    left_bounds: Bool[Array, ""]
    origin: Float[Array, " G"]
    """With `direction`, the ray of the first step that left the bounds."""
    direction: Float[Array, " G"]


def _estimate_mu(objective: _Objective, box: Box) -> Iterate:
    """Two Gauss–Newton steps from μ = ½: the first estimates μ, and the second its weights.

    If a step leaves the bounds, μ is usually ill-conditioned along its direction, and the sum of
    squares can have a minimum at either intersection of that line with the bounds. One more step
    starts from each, holding the μ on a bound there, and the better gets a final, exact solve.
    """
    zero, false = jnp.zeros_like(box.low), jnp.array(False)
    start = Iterate(objective.solver.fit_within_nests(), zero, box.clip(zero + 0.5), false)

    def take_step(index: Array, state: _State) -> _State:
        def start_on_bound(direction: Array) -> tuple[Iterate, Array]:
            mu, on_bound = _intersect_bounds(state.origin, direction, box)
            return start._replace(mu=mu), box.fixed | on_bound

        # Each step's start point, and which μ it holds.
        branches = [
            lambda: (start, box.fixed),
            lambda: (state.best, box.fixed),
            lambda: start_on_bound(state.direction),
            lambda: start_on_bound(-state.direction),
            lambda: (state.best, jnp.ones_like(box.fixed)),
        ]
        current, held = lax.switch(index, branches)
        proposal = objective.solve_step(current.mu, objective.compute_inclusive(current), held)
        # Only a step in which every μ was free can tell whether they are determined.
        singular = jnp.where(index < _FREE_STEPS, proposal.singular, state.best.singular)
        solution = proposal._replace(mu=box.clip(proposal.mu), singular=singular)

        def accept_step() -> _State:
            is_inside = ~state.left_bounds
            first_exit = is_inside & ((proposal.mu < box.low) | (proposal.mu > box.high)).any()
            origin = jnp.where(first_exit, current.mu, state.origin)
            direction = jnp.where(first_exit, proposal.mu - current.mu, state.direction)
            return _State(solution, state.loss, state.left_bounds | first_exit, origin, direction)

        def accept_if_better() -> _State:
            candidate = state._replace(best=solution, loss=objective.compute_loss(solution))
            return optax.tree.where(candidate.loss < state.loss, candidate, state)

        is_restart = (index >= _FREE_STEPS) & (index < _MAX_STEPS - 1)
        return lax.cond(is_restart, accept_if_better, accept_step)

    # A fixed step count, not a `while_loop`, so that JAX can differentiate the solves.
    def step_if_needed(index: Array, state: _State) -> _State:
        needed = (index < _FREE_STEPS) | state.left_bounds
        return lax.cond(needed, take_step, lambda _, same: same, index, state)

    initial = _State(start, jnp.array(jnp.inf, float), false, start.mu, zero)
    return lax.fori_loop(0, _MAX_STEPS, step_if_needed, initial).best


def _intersect_bounds(
    origin: Float[Array, " G"], direction: Float[Array, " G"], box: Box
) -> tuple[Float[Array, " G"], Bool[Array, " G"]]:
    """The point where a ray meets the bounds, and which μ are on a bound there."""
    moving = direction != 0
    distance = jnp.where(moving, jnp.where(direction > 0, box.high, box.low) - origin, 0)
    max_length = jnp.where(moving, distance / jnp.where(moving, direction, 1), jnp.inf)
    length = jnp.where(moving.any(), max_length.min(), 0)
    return box.clip(origin + length * direction), max_length <= length * SIMULTANEOUS_RATIO
