"""Find by simulation the number of attacks at which an estimator reaches an error."""

from __future__ import annotations

import functools
import math
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from nljax import checks
from nljax._backend.device import choose_chunk_width
from nljax.checks import Numbers
from nljax.choice.model import NestedLogit, compute_utility_error, require_single_model
from nljax.estimators.batches import count_cells_per_run
from nljax.estimators.paper.cramer_rao import cramer_rao
from nljax.montecarlo.job import Job
from nljax.montecarlo.runner import Options, start_job
from nljax.montecarlo.summary import Record
from nljax.montecarlo.trial import BlockSizes, Trial
from nljax.sampling.multinomial import Multinomials, split_attacks
from nljax.studies.estimation_errors import subtract_truth
from nljax.studies.estimator_registry import Estimator, Method, check_estimators

_BISECTIONS = 11
"""Of the range from 1 to 10¹² on a log scale, which leaves the answer within 1.4%."""

_MAX_ERROR_RATIO = 0.5
"""A hundred times the attacks should leave a tenth of the error. A larger ratio shows bias."""


def samples_needed(
    model: NestedLogit,
    coverage: Annotated[Numbers, "K N"],
    error: float | int = 0.1,
    confidence: float = 0.95,
    *,
    parameter: Literal["utility", "gamma"] | str = "utility",
    estimator: str | Estimator = "gls",
    known_gamma: bool = False,
    share: Annotated[Numbers, " K"] | None = None,
) -> int:
    """The attacks per coverage after which an estimator is within `error` with this `confidence`.

    The error is the worst in u(x) over all targets and x, or the worst in γ. With a `share` of the
    attacks for each coverage, the answer is their mean. It comes from simulating at each of a few
    sizes, since γ's error is far from normal until long after it is small. The estimator is a
    name or a function, as in `study`, and a run in which it fails counts as a miss.

    Examples:
        >>> import nljax as nl
        >>> 400_000 < nl.samples_needed(*nl.examples.two_by_two(), known_gamma=True) < 500_000
        True
    """
    checks.check_choice("parameter", parameter, ("utility", "gamma"))
    single_model = require_single_model(model, "samples_needed")
    bound = cramer_rao(single_model, coverage, known_gamma=known_gamma)
    if not jnp.isfinite(bound.w).all():
        raise ValueError("No number of attacks identifies this attacker; try design's coverages.")
    if parameter == "gamma" and not np.any(bound.gamma):
        raise ValueError("There is no gamma to learn; choose another parameter.")
    coverage = checks.check_coverage_table(coverage, model.nests.targets)
    max_error = float(checks.check_positive("error", checks.check_scalar("error", error)))
    level = float(checks.check_probability("confidence", confidence))
    if level > 0.9999:
        raise ValueError(f"confidence must be at most 0.9999, but it is {level}.")
    label = estimator if isinstance(estimator, str) else "estimator"
    method = Method(label, check_estimators({label: estimator})[label], bool(known_gamma))
    truth, shares = jax.device_get(model.normalized()), checks.check_shares(share, len(coverage))
    method.validate_inputs(truth, coverage.shape, coverage, truth.nests, truth.gamma)

    # Enough to see 20 runs past the quantile, and more where runs are cheap.
    runs = math.ceil(max(20 / min(level, 1 - level), min(4096, 2**20 / coverage.size)))

    def get_arguments(samples: float) -> tuple[Any, ...]:
        return truth, coverage, split_attacks(samples, shares)

    width = choose_chunk_width(count_cells_per_run(coverage.shape))
    sizes = functools.partial(BlockSizes, width, 2) if method.name else None
    program = Trial.from_function(_MaxErrorTrial(method), get_arguments(1.0), sizes).trace_program()

    def simulate_error(samples: float) -> float:
        job = Job([program], np.zeros(1, int), lambda _: get_arguments(samples), range(runs), runs)
        with start_job(job.choose_tier(_BISECTIONS * runs), Options(progress=False)) as results:
            errors = next(results.batches).statistics.kept[parameter]
        return np.quantile(np.where(np.isnan(errors), np.inf, errors), level, method="higher")

    low, high = 1.0, checks.MAX_SAMPLES / (len(shares) * shares.max())
    if (final_error := simulate_error(high)) > max_error:
        # Beyond the sampler's range, a consistent estimator's errors fall as 1/√attacks.
        is_consistent = method.name and method.needs_nests  # A logit or custom one may be biased.
        if not final_error < _MAX_ERROR_RATIO * simulate_error(high / 100) and not is_consistent:
            raise ValueError(
                f"The error of {label} stops falling at about {final_error:.3g}, so no number of "
                "attacks is enough; choose another estimator."
            )
        return math.ceil(high * min(final_error / max_error, 1e100) ** 2)
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if simulate_error(middle) > max_error else (low, middle)
    return math.ceil(high)


class _MaxErrorTrial(NamedTuple):
    method: Method

    def __call__(self, arguments: tuple[Any, ...], run: Int[Array, ""]) -> Record:
        truth, coverage, attacks = arguments
        # Every size uses the same uniform numbers, so errors fall smoothly.
        sampler = Multinomials.from_probs(jax.random.key(0), truth.probs(coverage), attacks)
        fit = self.method.fit_run(sampler.sample_run(run), coverage, truth.nests, truth.gamma)
        deviations = subtract_truth(fit.model, truth)
        w, c, gamma = deviations["w"], deviations["c"], deviations["gamma"]
        errors = {"utility": compute_utility_error(w, c), "gamma": abs(gamma).max()}
        return Record(kept={name: jnp.where(fit.ok, x, jnp.nan) for name, x in errors.items()})
