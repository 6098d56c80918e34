"""The measures that a study can compute from each run's fit."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.choice.nests import Nests
from nljax.defence.payoffs import Payoffs
from nljax.defence.search import Game, search_coverage
from nljax.estimators.bounds import Box
from nljax.estimators.fit import Fit
from nljax.estimators.likelihood import compute_deviance
from nljax.estimators.paper.per_target import PerTargetProblem
from nljax.estimators.scoring import SCORING
from nljax.estimators.search import MAX_STEPS, SearchSettings, maximize_likelihood
from nljax.montecarlo.variables import check_measure
from nljax.studies.estimation_errors import subtract_truth

Measure = Callable[..., Any]

_TEST_SIZE = 0.05


@dataclass(frozen=True)
class RunData:
    """The data that all fits of one run share."""

    truth: Any
    coverage: Any
    counts: Float[Array, "K N"]

    def compute_deviance(self, model: Any) -> Float[Array, ""]:
        attacks = self.counts.sum(1, keepdims=True)
        return compute_deviance(self.counts, attacks, model.log_probs(self.coverage))

    @functools.cached_property
    def logit_deviance(self) -> Float[Array, ""]:
        """The infimum over multinomial logits. With few attacks no finite parameters attain it."""
        nests = Nests.of(np.arange(self.counts.shape[1]))
        problem = PerTargetProblem.from_counts(self.counts, self.coverage, nests)
        box = Box(jnp.ones(nests.count), jnp.ones(nests.count))
        settings = SearchSettings(SCORING, MAX_STEPS, starts=1, learn_mu=False)
        return maximize_likelihood(problem, problem.get_start(box.low), box, settings).loss


def compute_deviation(fit: Fit, run: RunData, known_gamma: bool, values: Any = None) -> dict:
    """The estimate, or `values`, minus the truth; NaN for an entry that is not estimated."""
    deviations = subtract_truth(fit.model, run.truth, values)
    if isinstance(run.truth, NestedLogit):
        is_fixed = run.truth.nests.lone | known_gamma
        deviations["c"] = deviations["c"].at[-1].set(jnp.nan)
        deviations["gamma"] = jnp.where(is_fixed, jnp.nan, deviations["gamma"])
    return deviations


def compute_covered(fit: Fit, run: RunData, known_gamma: bool) -> dict[str, Array]:
    """Whether the 95% interval contains the truth."""

    def contains_zero(low: Array, high: Array) -> Array:
        return jnp.where(jnp.isnan(low) | jnp.isnan(high), jnp.nan, (low <= 0) & (high >= 0))

    low, high = (compute_deviation(fit, run, known_gamma, end) for end in fit.interval())
    return jax.tree.map(contains_zero, low, high)


def compute_divergence(fit: Fit, run: RunData, known_gamma: bool) -> Float[Array, ""]:
    """The Kullback–Leibler divergence Σ D·log(D / D̂), averaged over the coverages."""
    probs, log_probs = run.truth.probs(run.coverage), fit.model.log_probs(run.coverage)
    return compute_deviance(probs, jnp.ones((len(probs), 1)), log_probs) / len(probs)


def rejects_logit(fit: Fit, run: RunData, known_gamma: bool) -> Float[Array, ""]:
    """Whether the likelihood ratio to the best multinomial logit is significant at 5%.

    It is NaN unless the multinomial logit is a proper special case of the fitted model.
    """
    from nljax.estimators.logit_test import compute_critical_value  # SciPy takes 0.3 s to import.

    df = int((~fit.model.nests.lone).sum()) if is_nested_logit(fit.model) else 0
    low, high = fit.gamma_bounds or (0, np.inf)
    if known_gamma or not df or not low <= 1 < high:
        return jnp.array(jnp.nan)
    statistic = 2 * (run.logit_deviance - run.compute_deviance(fit.model))
    rejects = statistic > compute_critical_value(_TEST_SIZE, df, one_sided=low == 1)
    return jnp.where(jnp.isnan(statistic), jnp.nan, rejects)


MEASURES: dict[str, Measure] = {
    "deviation": compute_deviation,
    "covered": compute_covered,
    "divergence": compute_divergence,
    "rejects_logit": rejects_logit,
}

LIKELIHOOD_MEASURES = compute_covered, rejects_logit
"""They iterate, and share code with `mle`, so a checkpoint depends on its revision."""


def apply_measure(name: str, function: Measure, fit: Fit, run: RunData, known_gamma: bool) -> dict:
    """One array called `name`, or one for each key if `function` returns a mapping."""
    if function in MEASURES.values():
        output = function(fit, run, known_gamma)
    else:
        truth = run.truth.normalized() if is_nested_logit(run.truth) else run.truth
        output = function(fit, truth, run.coverage)
    output = output._asdict() if hasattr(output, "_asdict") else output
    if isinstance(output, Mapping):
        return {f"{name}_{key}": check_measure(f"{name}_{key}", x) for key, x in output.items()}
    return {name: check_measure(name, output)}


def compute_regret(fit: Fit, truth: Any, payoffs: Payoffs, optimum: Any) -> Float[Array, ""]:
    """What the defender loses by planning against the estimate; NaN if some γ̂ is 0 or less."""

    def add_batch_axis(attacker: Any) -> Any:
        return jax.tree.map(lambda x: x[None] if eqx.is_array(x) else x, attacker)

    plan = search_coverage(add_batch_axis(fit.model), payoffs)
    regret = optimum - Game(add_batch_axis(truth), payoffs).compute_value(plan.coverage)
    return jnp.where(jnp.isnan(plan.value), jnp.nan, regret)
