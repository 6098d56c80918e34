"""A nested logit whose utilities are linear in coefficients that targets may share."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nljax._backend.batching import map_runs
from nljax._backend.compilation import cached_jit
from nljax._backend.device import choose_chunk_width
from nljax._backend.interpreter import vmap_leading
from nljax.choice.attacker import Attacker
from nljax.choice.tree import Tree, TreeChoice, compute_tree_choice
from nljax.estimators.bounds import Box, compute_mu_bounds
from nljax.estimators.fit import Estimate, Fit
from nljax.estimators.gamma_ordering import GammaOrder
from nljax.estimators.maximum import find_maximum
from nljax.estimators.paper.per_target import PerTargetProblem
from nljax.estimators.problem import AttackerProblem, ravel_params
from nljax.estimators.scoring import SCORING
from nljax.estimators.search import MAX_STEPS, SearchSettings
from nljax.estimators.standard_errors import (
    AttackerEvidence,
    Covariances,
    Sampling,
    compute_covariances,
    invert_information,
)
from nljax.estimators.starts import choose_start_count
from nljax.hints import format_option

_ANY_POSITIVE_GAMMA = 1e-6, 1e6
"""With shared coefficients no parameterization is smooth through μ = 0, so μ stays positive."""


class Periods(NamedTuple):
    """The `coverage` argument of a `LinearUtility`."""

    features: Float[Any, "*K F N"]
    available: Bool[Any, "*K N"]
    offset: Float[Any, "*K N"] | None = None


class LinearUtility(Attacker):
    """u = Σ coefficient·feature + constant + offset. Nests in one group share a μ = 1/γ."""

    coefficients: Float[Array | np.ndarray, " C"]
    mu: Float[Array | np.ndarray, " groups"]
    slots: Int[Array | np.ndarray, "terms N"]
    """Coefficient index per feature (the constant comes last) and target; −1 for none."""
    group: Int[Array | np.ndarray, " G"]
    nests: Tree

    def log_probs(self, coverage: Periods) -> Float[Array, "... N"]:
        if coverage.available.ndim > 1:
            return vmap_leading(lambda period: self.compute_choice(period)[1].log_probs, coverage)
        return self.compute_choice(coverage)[1].log_probs

    def compute_choice(self, period: Periods) -> tuple[Float[Array, " N"], TreeChoice]:
        """One period's utilities, and the choice among them."""
        by_target = jnp.append(self.coefficients, 0)[self.slots]
        utility = sum(map(jnp.multiply, by_target[:-1], period.features), by_target[-1])
        utility = utility if period.offset is None else utility + period.offset
        mu = jnp.asarray(self.mu)[self.group]
        return utility, compute_tree_choice(utility, mu, self.nests, period.available)

    def compute_log_probs_in_chunks(self, periods: Periods) -> Float[Array, "K N"]:
        return self._map_chunks(LinearUtility.log_probs, periods)

    def compute_choices_in_chunks(self, periods: Periods) -> tuple[Float[Array, "K N"], TreeChoice]:
        return self._map_chunks(LinearUtility.compute_choice, periods)

    def _map_chunks(self, kernel: Any, periods: Periods) -> Any:
        """Apply `kernel` to each period, in little more memory than the result takes."""
        cells = self.slots.size
        return map_runs(kernel, self, periods, 1, choose_chunk_width(cells), cells)

    @property
    def is_papers_model(self) -> bool:
        """Whether it is flat, with a w per target, a γ per nest and a c for all targets but one."""
        slopes, constants = self.slots[0], self.slots[-1]
        has_slopes = len(self.slots) == 2 and len(np.unique(slopes[slopes >= 0])) == len(slopes)
        has_gammas = len(np.unique(self.group)) == self.nests.count and not self.nests.parents
        return bool(has_slopes and has_gammas and (constants < 0).sum() == 1)


class OrderedProblem(AttackerProblem):
    """A `LinearUtility`'s likelihood, with each μ replaced by its `GammaOrder` position."""

    order: GammaOrder = eqx.field(kw_only=True)
    box: Box = eqx.field(kw_only=True)

    def build_attacker(self, params: Float[Array, " P"]) -> Any:
        mu = self.order.compute_mu(self.box.get_mu(params), self.box)
        return super().build_attacker(self.box.replace_mu(params, mu))


def build_mu_constraints(
    tree: Tree,
    group: Int[Any, " G"],
    fixed_gamma: Float[np.ndarray, " groups"],
    gamma_bounds: tuple[float, float] | None,
    *,
    allow_zero_mu: bool = False,
) -> tuple[Box, GammaOrder]:
    """`fixed_gamma` is NaN where γ is learned. Without `gamma_bounds`, γ is unordered."""
    mu_bounds = compute_mu_bounds(gamma_bounds or (None if allow_zero_mu else _ANY_POSITIVE_GAMMA))
    box = Box(*(np.where(np.isnan(fixed_gamma), bound, 1 / fixed_gamma) for bound in mu_bounds))
    if gamma_bounds is None or not tree.parents:
        return box, GammaOrder.build_empty()
    order = GammaOrder.from_tree(tree, group)
    if len(conflicts := np.argwhere(order.inside & (box.low[:, None] > box.high))):
        inner, outer = (tree.labels[list(group).index(index)] for index in conflicts[0])
        raise ValueError(
            f"The gamma of {inner!r} must be at least that of {outer!r}, which contains it, but "
            f"the fixed values and {format_option('gamma_bounds')} conflict; change one of them."
        )
    return order.narrow_box(box), order


class LinearOptimum(NamedTuple):
    params: Float[Array, " P"]
    """In the search space."""
    model_params: Float[Array, " C"]
    """The coefficients, and then each group's μ."""
    step: Float[Array, " C"]
    """If there is no maximum, the direction in which `model_params` diverges."""
    status: Int[Array, ""]
    loss: Float[Array, ""]


class LinearFit(NamedTuple):
    fit: Fit
    """Its model is the last iterate, unmasked even if the search failed."""
    box: Box
    covariances: Covariances
    optimum: LinearOptimum
    logit: LinearOptimum
    """The multinomial logit: every μ is fixed at its feasible value nearest 1."""

    def compute_log_probs(self) -> Float[np.ndarray, "K N"]:
        assert self.fit.evidence is not None
        return np.asarray(self.fit.model.compute_log_probs_in_chunks(self.fit.evidence.coverage))


def fit_linear(
    family: LinearUtility,
    counts: Float[Array, "K N"],
    periods: Periods,
    fixed_gamma: Float[np.ndarray, " groups"],
    gamma_bounds: tuple[float, float] | None,
    sampling: Sampling,
) -> LinearFit:
    """Run `mle`'s search, and compute covariances. `fixed_gamma` is NaN where γ is learned."""
    # `PerTargetProblem` standardizes each feature, so an outlier would round its other values away.
    has_outliers = np.abs(np.asarray(periods.features)).max(initial=0) > 1
    per_target = family.is_papers_model and periods.offset is None and not has_outliers
    box, order = build_mu_constraints(
        family.nests, family.group, fixed_gamma, gamma_bounds, allow_zero_mu=per_target
    )
    logit_mu = np.clip(1.0, box.low, box.high)
    data = counts, periods, jax.device_put(family)
    space = natural = (_PerTargetSpace if per_target else _NaturalSpace)(*data)
    if order.depth:
        space = _OrderedSpace(*data, order, box)

    logit_start = np.append(family.coefficients, logit_mu)
    logit = optimum = _run_search(space, Box(logit_mu, logit_mu), np.array(1), logit_start)
    if not box.fixed.all():
        start_count = np.array(choose_start_count(family.nests.count))
        optimum = _run_search(space, box, start_count, logit.model_params)
    on_bound = box.is_on_bound(np.asarray(optimum.params if order.depth else optimum.model_params))
    if order.depth:  # Covariances are computed in the natural parameters.
        optimum = optimum._replace(params=optimum.model_params)
    model, covariances = _build_model_and_covariances(natural, optimum, box, sampling, on_bound)
    fit = Fit.from_estimate(
        Estimate(model, optimum.status, on_bound), AttackerEvidence(counts, periods)
    )
    return LinearFit(fit, box, *jax.device_get((covariances, optimum, logit)))


class _NaturalSpace(eqx.Module):
    """A search space: the coefficients and μ of `LinearUtility` themselves."""

    counts: Float[Array, "K N"]
    periods: Periods
    family: LinearUtility

    def build_problem(self) -> Any:
        return AttackerProblem(self.counts, self.periods, self.family, separable=True)

    def convert_box(self, box: Box) -> Box:
        return box

    def convert_start(self, logit: Float[Array, " C"]) -> Array | None:
        """The multinomial logit's likelihood is concave, so its maximum is a good start."""
        return logit

    def to_linear(self, problem: Any, params: Float[Array, " P"], box: Box) -> Float[Array, " C"]:
        return params


class _OrderedSpace(_NaturalSpace):
    """The coefficients, and each μ's position below its parent's."""

    order: GammaOrder
    box: Box

    def build_problem(self) -> Any:
        data = self.counts, self.periods, self.family
        return OrderedProblem(*data, separable=True, order=self.order, box=self.box)

    def convert_start(self, logit: Float[Array, " C"]) -> Array | None:
        position = self.order.compute_position(self.box.get_mu(logit), self.box)
        return self.box.replace_mu(logit, position)

    def to_linear(self, problem: Any, params: Float[Array, " P"], box: Box) -> Float[Array, " C"]:
        return ravel_params(problem.build_attacker(params))


class _PerTargetSpace(_NaturalSpace):
    """The parameters and starts of `mle`, so that both find the same maximum."""

    def build_problem(self) -> Any:
        coverage, nests = self.periods.features[:, 0], self.family.nests.to_nests()
        return PerTargetProblem.from_counts(self.counts, coverage, nests, self.periods.available)

    def convert_box(self, box: Box) -> Box:
        return Box(box.low[self.family.group], box.high[self.family.group])

    def convert_start(self, logit: Float[Array, " C"]) -> Array | None:
        return None

    def to_linear(self, problem: Any, params: Float[Array, " P"], box: Box) -> Float[Array, " C"]:
        family, (w, c) = self.family, problem.decode_params(params)
        # The reference target's constant has slot −1, and goes to a padding entry that is dropped.
        by_target = jnp.stack([w, c - c[family.slots[-1].argmin()]])
        coefficients = jnp.append(family.coefficients, 0).at[family.slots].set(by_target)[:-1]
        mu = box.low.at[family.group].set(self.convert_box(box).get_mu(params))
        return jnp.append(coefficients, mu)


@cached_jit(passes=2**10)
def _run_search(space: _NaturalSpace, box: Box, start_count: Any, logit: Array) -> LinearOptimum:
    problem = space.build_problem()
    settings = SearchSettings(SCORING, MAX_STEPS, start_count, learn_mu=True)
    # Below a parent on γ's upper bound, every position is the same μ.
    unique = not isinstance(space, _OrderedSpace)
    params, status, loss, step = find_maximum(
        problem, space.convert_box(box), settings, space.convert_start(logit), unique=unique
    )
    current, stepped = (space.to_linear(problem, p, box) for p in (params, params + step))
    return LinearOptimum(params, current, stepped - current, status, loss)


@cached_jit(passes=64)
def _build_model_and_covariances(
    space: _NaturalSpace, optimum: LinearOptimum, box: Box, sampling: Sampling, on_bound: Any
) -> tuple[LinearUtility, Covariances]:
    problem = space.build_problem()
    transform = functools.partial(space.to_linear, problem, box=box)
    covariances = compute_covariances(
        problem, optimum.params, space.convert_box(box), on_bound.any(), sampling, transform
    )
    coefficients, mu = jnp.split(optimum.model_params, [len(space.family.coefficients)])
    return dataclasses.replace(space.family, coefficients=coefficients, mu=mu), covariances


def find_unidentified(result: LinearFit) -> Bool[np.ndarray, " P"]:
    """The parameters that no counts could determine in these periods.

    The information is evaluated at a random point, since it may be singular at the estimate alone.
    """
    model, evidence, (low, high) = result.fit.model, result.fit.evidence, result.box
    assert evidence is not None
    rng = np.random.default_rng(0)
    mu = np.where(low < high, rng.uniform(0.5, 0.9, len(low)), low)
    # Small enough that no probability underflows, since outliers are clipped to 1.
    coefficients = rng.normal(size=len(model.coefficients)) * mu.min() / len(model.slots)
    features = np.clip(np.asarray(evidence.coverage.features), -1, 1)
    periods = evidence.coverage._replace(features=features)
    problem = AttackerProblem(evidence.counts, periods, model, separable=True)
    return np.asarray(_find_flat_params(problem, np.append(coefficients, mu), low == high))


@cached_jit(passes=64)
def _find_flat_params(problem: AttackerProblem, params: Array, fixed: Array) -> Array:
    return invert_information(problem, params, fixed).flat
