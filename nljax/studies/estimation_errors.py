"""An estimate's errors in one run, and a study's variables from their sums over runs."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer, Real

from nljax.choice.model import NestedLogit, compute_utility_error, is_nested_logit
from nljax.choice.nests import Nests
from nljax.estimators.fit import Fit, Parameters, Status
from nljax.montecarlo.variables import Arrays, Descriptions

PARAMETERS = ("w", "c", "gamma")
FIRST_RUN_COUNT = 3

VARIABLES: Descriptions = {
    "mse": (["parameter"], "mean over usable runs of the entries' mean squared error"),
    "mse_stderr": (["parameter"], "Monte Carlo standard error of mse"),
    "error_quantile": (["parameter", "level"], "quantile of the usable runs' errors, within 2%"),
    "squared_bias": (["parameter"], "mean over entries of the squared mean deviation"),
    "utility_error": ([], "mean over usable runs of the worst error in u(x)"),
    "run_error": (["parameter", "run"], "error of each of the first runs"),
    "failed": ([], "share of runs with no estimate"),
    "failed_by_reason": (["reason"], "share of runs that failed for this reason"),
    "non_rum": ([], "share of runs whose estimate has some gamma below 1"),
    "on_bound": ([], "share of runs whose estimate has some gamma on a bound"),
}


class Terms(NamedTuple):
    """What a run adds to its estimator's sums. A failed run adds only its status.

    A run's error in a parameter is its entries' mean squared error. Checkpoints store the fields in
    this order.
    """

    statuses: Real[Any, "*batch status"]
    error: Float[Any, "*batch 3"]
    error_squared: Float[Any, "*batch 3"]
    deviation: Parameters
    first_runs: Float[Any, "*batch 3 first"]
    """The error at this run's index, NaN if the run failed, and 0 at the other indices."""
    utility_error: Float[Any, "*batch"]
    non_rum: Float[Any, "*batch"]
    on_bound: Float[Any, "*batch"]


class Score(NamedTuple):
    is_usable: Bool[Array, ""]
    terms: Terms
    error: Float[Array, " 3"]
    """NaN if the run failed."""


def count_entries(nests: Nests) -> tuple[int, int, int]:
    return nests.targets, nests.targets, max(int((~nests.lone).sum()), 1)


def map_to_nests(nests: Nests, values: Float[Any, " S"], source: Nests) -> Float[Any, " G"]:
    """For each of `nests`, the value of the `source` nest with the same targets, or else NaN."""
    indices = source.places_of(nests)
    return values if source == nests else jnp.where(indices >= 0, values[indices], jnp.nan)


def get_parameters(model: Any) -> dict[str, Any]:
    """The floating-point leaves of `model`, by field name."""
    if isinstance(model, Parameters):
        return model._asdict()
    leaves = jax.tree.leaves_with_path(eqx.filter(model, eqx.is_inexact_array))
    return {jax.tree_util.keystr(path, simple=True, separator="_"): x for path, x in leaves}


def subtract_truth(model: Any, truth: Any, values: Any = None) -> dict[str, Array]:
    """The parameters of `model`, or `values` for them such as interval ends, minus the truth's.

    The result is NaN where `model` has no matching parameter. Between nested logits, c is relative
    to the last target's, and a singleton nest's γ gives 0.
    """
    values, expected = model if values is None else values, get_parameters(truth)
    deviations = {name: jnp.full(x.shape, jnp.nan) for name, x in expected.items()}
    if type(model) is type(truth) and not is_nested_logit(truth):
        for name, actual in get_parameters(values).items():
            if name in expected and actual.shape == expected[name].shape:
                deviations[name] = actual - expected[name]
    if isinstance(model, NestedLogit) and isinstance(truth, NestedLogit):
        gamma = map_to_nests(truth.nests, values.gamma, model.nests)
        deviations["w"] = values.w - truth.w
        deviations["c"] = values.c - model.c[-1] - (truth.c - truth.c[-1])
        deviations["gamma"] = jnp.where(truth.nests.lone, 0, gamma - truth.gamma)
    return deviations


def score_fit(fit: Fit, truth: Any, run: Int[Array, ""]) -> Score:
    model, truth = (x if isinstance(x, NestedLogit) else None for x in (fit.model, truth))
    # A built-in fit without bounds is on none, which XLA takes seconds to deduce for a GPU.
    on_bound = fit.on_bound[:0] if fit.evidence and not fit.gamma_bounds else fit.on_bound
    return _compute_score(model, fit.status, on_bound, truth, run)


@eqx.filter_jit
def _compute_score(
    model: NestedLogit | None,
    status: Integer[Array, ""],
    on_bound: Bool[Array, " G"],
    truth: NestedLogit | None,
    run: Int[Array, ""],
) -> Score:
    """`model` or `truth` is None if it is not a nested logit. All errors are NaN then."""
    deviations, sizes = Parameters(*jnp.full((3, 1), jnp.nan)), (1, 1, 1)
    if truth is not None:
        by_name = subtract_truth(model, truth)
        deviations = Parameters(*(by_name[name] for name in PARAMETERS))
        sizes = count_entries(truth.nests)
    error = jnp.stack([(x**2).sum() / size for x, size in zip(deviations, sizes, strict=True)])

    # A user's estimator may report any status, and any numbers.
    is_finite, non_rum = jnp.array(True), jnp.array(False)
    if model is not None:
        gamma = jnp.where(model.nests.lone, 1, model.gamma)
        is_finite = jnp.isfinite(sum((x**2).sum() for x in (model.w, model.c, gamma)))
        non_rum = (gamma < 1).any()
    is_valid = (status >= 0) & (status < len(Status)) & (is_finite | (status != Status.OK))
    status = jnp.where(is_valid, status, Status.NOT_FINITE)
    is_usable = status == Status.OK

    def mask_failed(values: Any) -> Array:
        return jnp.where(is_usable, values, 0).astype(float)

    run_error = jnp.where(is_usable, error, jnp.nan)
    terms = Terms(
        statuses=(status == np.arange(len(Status))).astype(float),
        error=mask_failed(error),
        error_squared=mask_failed(error**2),
        deviation=Parameters(*map(mask_failed, deviations)),
        first_runs=jnp.where(run == np.arange(FIRST_RUN_COUNT), run_error[:, None], 0),
        utility_error=mask_failed(compute_utility_error(deviations.w, deviations.c)),
        non_rum=mask_failed(non_rum),
        on_bound=mask_failed(on_bound.size > 0 and on_bound.any()),
    )
    return Score(is_usable, terms, run_error)


@np.errstate(all="ignore")
def compute_error_arrays(
    sums: Terms, quantiles: np.ndarray, nests: Nests | None, known_gamma: Bool[np.ndarray, " M"]
) -> Arrays:
    """The error variables, from `sums` on the axes (points, methods).

    Errors are NaN where more than half of the runs failed, and for a γ that is not learned.
    """
    usable, runs = sums.statuses[..., Status.OK, None], sums.statuses.sum(-1, keepdims=True)
    has_gamma = nests is not None and not nests.lone.all()
    mask = np.where([[True, True, has_gamma and not known] for known in known_gamma], 1, np.nan)
    per_run = np.where(2 * usable >= runs, 1 / usable, np.nan)
    mse = sums.error * per_run * mask
    variance = np.maximum(sums.error_squared * per_run - mse**2, 0)
    bias = np.stack([((x * per_run) ** 2).sum(-1) for x in sums.deviation], -1)
    run_error = np.where(np.arange(FIRST_RUN_COUNT) < runs[..., None], sums.first_runs, np.nan)
    return {
        "mse": mse,
        "mse_stderr": np.sqrt(variance / np.where(usable > 1, usable - 1, np.nan)),
        "error_quantile": np.where(np.isnan(mse)[..., None], np.nan, quantiles),
        "squared_bias": bias / (count_entries(nests) if nests else 1) * mask,
        "utility_error": sums.utility_error * per_run[..., 0],
        "run_error": run_error * mask[..., None],
        "failed": ((runs - usable) / runs)[..., 0],
        "failed_by_reason": sums.statuses[..., 1:] / runs,
        "non_rum": sums.non_rum / runs[..., 0],
        "on_bound": sums.on_bound / runs[..., 0],
    }
