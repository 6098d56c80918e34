"""Maximum likelihood, for the paper's model or any other attacker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from nljax import checks
from nljax.checks import Numbers
from nljax.choice.attacker import (
    Attacker,
    compute_validated_log_probs,
    get_batch_shape,
    require_attacker,
    require_float_parameters,
)
from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.choice.nests import Gamma, Nests
from nljax.choice.tree_logit import TreeLogit
from nljax.estimators.batches import expand_batch_rank, map_tables
from nljax.estimators.bounds import GAMMA_BOUNDS, Box, check_gamma_bounds, compute_mu_bounds
from nljax.estimators.fit import Estimate, Fit, Status, select_first_failure
from nljax.estimators.lbfgs import run_lbfgs
from nljax.estimators.maximum import find_maximum, find_never_attacked
from nljax.estimators.paper.observations import Observations
from nljax.estimators.paper.per_target import PerTargetProblem, count_cells_per_fit
from nljax.estimators.paper.uncertainty import PaperEvidence
from nljax.estimators.problem import AttackerProblem
from nljax.estimators.scoring import SCORING
from nljax.estimators.search import MAX_STEPS, SearchResult, SearchSettings
from nljax.estimators.standard_errors import AttackerEvidence, count_attacker_cells
from nljax.estimators.starts import choose_start_count, run_multistart
from nljax.estimators.tree import fit_tree

_MAX_OPTAX_STEPS = 10_000


def mle(
    counts: Annotated[Numbers, "*batch K N"],
    coverage: Annotated[Any, "K N"],
    nests: Nests | Numbers | Attacker,
    *,
    gamma: Gamma | None = None,
    gamma_bounds: Annotated[Numbers, "2"] | None = GAMMA_BOUNDS,
    optimizer: optax.GradientTransformation | None = None,
    starts: int | None = None,
    start: NestedLogit | None = None,
    max_steps: int | None = None,
) -> Fit:
    """Maximise Σ counts·log D over w, c and, unless `gamma` is given, γ.

    Any K ≥ 3 coverages will do, and counts may be zero or fractional. A run is `ok` only if its
    Newton decrement has vanished at a finite point.

    Args:
        nests: Or any `Attacker`, which is then the family to fit and the start. For one of your
            own, `coverage` may be any pytree whose arrays start with an axis K.
        gamma_bounds: A learned γ stays within these, and `fit.on_bound` marks where it ends on
            one. In a `TreeLogit` it also stays at or above its parent's. With `None`, 1/γ may be
            any number, and in a `TreeLogit` any positive one.
        optimizer: Any optax optimiser; `fisher_scoring()` by default. Each new one compiles.
        starts: The maximum number of initial values of γ, since scarce data give local maxima. By
            default 3 plus two per nest, up to 27; a run stops early once its maximum is clear.
        start: A model to start from first. With `starts=1` the search is only a local one.
        max_steps: For each start: 200 by default, or 10,000 with an `optimizer`.

    Examples:
        >>> import nljax as nl
        >>> model, coverage = nl.examples.two_by_two()
        >>> counts = 10**6 * model.probs(coverage)
        >>> fit = nl.mle(counts, coverage, model.nests, gamma_bounds=(1, 1.8))
        >>> bool(fit.ok), fit.on_bound.tolist()
        (True, [False, True])
    """
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError("optimizer must be an optax optimiser, such as optax.lbfgs().")
    if max_steps is None:
        max_steps = MAX_STEPS if optimizer is None else _MAX_OPTAX_STEPS
    steps = np.array(checks.check_count("max_steps", max_steps))
    settings = SearchSettings(optimizer or SCORING, steps, starts=1, learn_mu=False)
    bounds = check_gamma_bounds(gamma_bounds)
    if type(nests) is TreeLogit:
        if start is not None:
            raise ValueError("A TreeLogit is its own start; pass it in place of nests.")
        return fit_tree(counts, coverage, nests, gamma, bounds, settings, starts)
    if isinstance(nests, Attacker) and not is_nested_logit(nests):
        for name, value in {"gamma": gamma, "starts": starts, "start": start}.items():
            if value is not None or bounds != GAMMA_BOUNDS:
                name = "gamma_bounds" if value is None else name
                raise ValueError(
                    f"{name} is for a NestedLogit. A {type(nests).__name__} starts from its own "
                    "parameters, and must keep them in range itself."
                )
        settings = settings._replace(damped=optimizer is None)
        return _fit_attacker(counts, coverage, require_attacker(nests, "mle"), settings)
    if start is None and isinstance(nests, NestedLogit):
        start = nests
    return _fit_papers_model(counts, coverage, nests, gamma, bounds, settings, starts, start)


def mle_lbfgs(
    counts: Annotated[Numbers, "*batch K N"],
    coverage: Annotated[Numbers, "K N"],
    nests: Nests | Numbers | Attacker,
    *,
    gamma: Gamma | None = None,
    gamma_bounds: Annotated[Numbers, "2"] | None = GAMMA_BOUNDS,
    max_steps: int = _MAX_OPTAX_STEPS,
) -> Fit:
    """Maximise the likelihood of `mle` with `jax.grad` and `optax.lbfgs`, from one start.

    It is a baseline for comparisons: `mle` is quicker, and tries several starts. No step solves
    with the Fisher information. A run is `ok` only if the Newton decrement has vanished at its end.

    Examples:
        >>> import nljax as nl
        >>> model, coverage = nl.examples.two_by_two()
        >>> print(nl.mle_lbfgs(10**8 * model.probs(coverage), coverage, model).model.gamma.round(3))
        [1.5 2. ]
    """
    steps = np.array(checks.check_count("max_steps", max_steps))
    settings = SearchSettings(SCORING, steps, starts=1, learn_mu=False)
    data = Observations.from_arguments("mle_lbfgs", counts, coverage, nests, gamma)
    return _search_batch(data, run_lbfgs, settings, check_gamma_bounds(gamma_bounds), start=None)


def _fit_papers_model(
    counts: Any,
    coverage: Any,
    nests: Any,
    gamma: Any,
    bounds: tuple[float, float] | None,
    settings: SearchSettings,
    starts: int | None,
    start: Any,
) -> Fit:
    rank = len(start.batch) if is_nested_logit(start) else 0
    data = Observations.from_arguments("mle", counts, coverage, nests, gamma, rank)
    if start is not None:
        if not is_nested_logit(start) or start.nests != data.nests:
            raise ValueError("start must be a NestedLogit with the same nests as are being fitted.")
        checks.broadcast_batch_shapes(counts=data.counts.shape[:-2], start=start.batch)
        start = jax.tree.map(lambda x: expand_batch_rank(x, 1, data.batch_rank), start)
    starts = choose_start_count(data.nests.count, starts)
    settings = settings._replace(starts=np.array(starts), learn_mu=data.gamma is None)
    return _search_batch(data, run_multistart, settings, bounds, start)


def _search_batch(
    data: Observations,
    search: Callable[..., SearchResult],
    settings: SearchSettings,
    bounds: tuple[float, float] | None,
    start: NestedLogit | None,
) -> Fit:
    cells = count_cells_per_fit(data.counts.shape[-2], data.nests)
    shared = search, settings, compute_mu_bounds(bounds)
    estimate = data.map_runs(
        _fit_papers_run, shared, start, cells=cells, entries_per_cell=4, passes=8
    )
    return Fit.from_estimate(estimate, PaperEvidence(*data), bounds if data.gamma is None else None)


def _fit_papers_run(
    data: Observations, shared: tuple[Any, SearchSettings, Array], start: NestedLogit | None
) -> Estimate:
    (search, settings, mu_bounds), nests = shared, data.nests
    problem = PerTargetProblem.from_counts(data.counts, data.coverage, nests)
    box = Box.from_gamma(nests, data.gamma, mu_bounds)
    if start is not None and data.gamma is not None:
        start = NestedLogit.build_unchecked(start.w, start.c, data.gamma, nests)
    failure = select_first_failure(
        (data.has_invalid_input(), Status.BAD_INPUT),
        (find_never_attacked(data.counts).any(), Status.NO_MAXIMUM),
    )
    initial = None if start is None else problem.encode_model(start)
    params, status, *_ = find_maximum(problem, box, settings, initial, failure, search=search)
    gamma = 1 / box.get_mu(params) if data.gamma is None else data.gamma
    model = NestedLogit.build_unchecked(*problem.decode_params(params), gamma, nests)
    return Estimate.from_model(model, status, box.is_on_bound(params))


def _fit_attacker(counts: Any, coverage: Any, family: Attacker, settings: SearchSettings) -> Fit:
    if not jax.tree.leaves(eqx.filter(family, eqx.is_inexact_array)):
        raise ValueError(
            f"This {type(family).__name__} has no parameters to fit; give it floating-point "
            "leaves, such as 0.0 in place of 0."
        )
    if batch_shape := get_batch_shape(family):
        raise ValueError(
            f"mle starts from one {type(family).__name__}, not a batch of shape {batch_shape}; "
            "index the batch, or use jax.vmap."
        )
    coverage = checks.copy_as_arrays(coverage)
    table_shape = compute_validated_log_probs(family, coverage).shape
    if len(table_shape) != 2:
        raise ValueError(
            f"mle needs one attacker, whose log_probs gives a row per coverage, shape (K, N); "
            f"this {type(family).__name__}'s has the shape {table_shape}."
        )
    require_float_parameters(family, coverage)
    counts = checks.check_counts(counts, table_shape)
    coverage = jax.tree.map(lambda x: expand_batch_rank(x, x.ndim, counts.ndim - 2), coverage)
    cells = count_attacker_cells(family, table_shape)
    shared, per_run = (family, settings), (counts, coverage)
    estimate = map_tables(_fit_attacker_run, shared, per_run, counts.shape, cells=cells, passes=8)
    model = eqx.combine(estimate.model, family)
    return Fit.from_estimate(estimate._replace(model=model), AttackerEvidence(counts, coverage))


def _fit_attacker_run(shared: tuple[Attacker, SearchSettings], run: tuple[Array, Any]) -> Estimate:
    (family, settings), (counts, coverage) = shared, run
    problem = AttackerProblem(counts.astype(float), coverage, family)
    failure = select_first_failure(
        (checks.has_invalid_counts(counts), Status.BAD_INPUT), (counts.sum() == 0, Status.SINGULAR)
    )
    params, status, *_ = find_maximum(
        problem, Box.build_empty(), settings, None, failure, unique=False
    )
    arrays = eqx.filter(problem.build_attacker(params), eqx.is_array)
    return Estimate.from_model(arrays, status, jnp.zeros(0, bool))
