"""`mle` for nests within nests, which is a `LinearUtility` with coverage as its one feature."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax.choice.nests import check_gamma_for_structure
from nljax.choice.tree import Tree
from nljax.choice.tree_logit import TreeLogit
from nljax.estimators.batches import expand_batch_rank, map_tables
from nljax.estimators.bounds import Box
from nljax.estimators.fit import Estimate, Evidence, Fit, Status, select_first_failure
from nljax.estimators.gamma_ordering import GammaOrder
from nljax.estimators.linear import LinearUtility, OrderedProblem, Periods, build_mu_constraints
from nljax.estimators.maximum import find_maximum, find_never_attacked
from nljax.estimators.problem import AttackerProblem
from nljax.estimators.search import SearchSettings
from nljax.estimators.standard_errors import compute_param_variances, count_attacker_cells
from nljax.estimators.starts import choose_start_count


def fit_tree(
    counts: Any,
    coverage: Any,
    start: TreeLogit,
    gamma: Any,
    bounds: tuple[float, float] | None,
    settings: SearchSettings,
    starts: int | None,
) -> Fit:
    tree = start.nests
    if start.batch or not checks.is_concrete(gamma):
        raise ValueError("mle takes one TreeLogit to start from, and a gamma that is not traced.")
    coverage = checks.check_coverage_table(coverage, tree.targets)
    counts = checks.check_counts(counts, coverage.shape)
    coverage = expand_batch_rank(coverage, 2, counts.ndim - 2)
    fixed = np.nan if gamma is None else check_gamma_for_structure(gamma, tree, ordered=True)
    if np.ndim(fixed) > 1:
        raise ValueError("For a TreeLogit, gamma must be one number for each nest.")
    fixed = np.where(tree.lone, 1, fixed)
    box, order = build_mu_constraints(tree, np.arange(tree.count), fixed, bounds)

    starts = choose_start_count(tree.count, starts)
    settings = settings._replace(starts=np.array(starts), learn_mu=gamma is None)
    cells, shared = count_attacker_cells(start, counts.shape), (start, box, order, settings)
    estimate = map_tables(_fit_run, shared, (counts, coverage), counts.shape, cells=cells, passes=8)
    evidence = TreeEvidence(counts, coverage, gamma is not None)
    return Fit.from_estimate(estimate, evidence, bounds if gamma is None else None)


def _fit_run(
    shared: tuple[TreeLogit, Box, GammaOrder, SearchSettings], run: tuple[Array, Array]
) -> Any:
    (start, box, order, settings), (counts, coverage) = shared, run
    family, periods = _to_linear(start), _build_periods(coverage)
    problem = OrderedProblem(counts.astype(float), periods, family, order=order, box=box)
    failure = select_first_failure(
        (checks.has_invalid_counts(counts), Status.BAD_INPUT),
        (find_never_attacked(counts).any(), Status.NO_MAXIMUM),
    )
    initial = problem.get_start(order.compute_position(family.mu, box))
    params, status, *_ = find_maximum(problem, box, settings, initial, failure, unique=False)
    fitted = problem.build_attacker(params)
    model = _to_tree_logit(fitted.coefficients, 1 / fitted.mu, start.nests)
    return Estimate.from_model(model, status, box.is_on_bound(params))


def _build_periods(coverage: Float[Array, "K N"]) -> Periods:
    return Periods(coverage[:, None], jnp.ones(coverage.shape, bool))


def _to_linear(model: TreeLogit) -> LinearUtility:
    """Its coefficients are w, and then c less the last target's."""
    tree = model.nests
    coefficients = jnp.concatenate([model.w, model.c[:-1] - model.c[-1]])
    slots = np.append(np.arange(2 * tree.targets - 1), -1).reshape(2, -1)
    return LinearUtility(coefficients, 1 / model.gamma, slots, np.arange(tree.count), tree)


def _to_tree_logit(coefficients: Array, gamma: Array, tree: Tree) -> TreeLogit:
    w, c = jnp.append(coefficients, 0).reshape(2, -1)
    return TreeLogit.build_unchecked(w, c, gamma, tree)


class TreeEvidence(Evidence):
    known_gamma: bool = eqx.field(static=True)

    def compute_variances(self, fit: Fit) -> TreeLogit:
        cells = count_attacker_cells(fit.model, self.counts.shape, fit.status.size)
        per_run = fit.model, self
        return map_tables(_compute_run_variances, None, per_run, self.counts.shape, cells=cells)


def _compute_run_variances(_: None, run: tuple[TreeLogit, TreeEvidence]) -> TreeLogit:
    """From the information, with Var γ = γ⁴·Var μ."""
    model, evidence = run
    family, periods = _to_linear(model), _build_periods(evidence.coverage)
    problem = AttackerProblem(evidence.counts.astype(float), periods, family)
    fixed_mu = jnp.asarray(model.nests.lone | evidence.known_gamma)
    variances = compute_param_variances(problem, fixed_mu)
    return _to_tree_logit(variances.coefficients, model.gamma**4 * variances.mu, model.nests)
