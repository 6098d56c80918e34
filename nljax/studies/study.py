"""`nl.study`: an estimator's error as a function of the sample size."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import xarray as xr

from nljax.checks import Numbers
from nljax.choice.attacker import Attacker
from nljax.choice.nests import Nests
from nljax.montecarlo.runner import Options, start_job
from nljax.montecarlo.simulate import DEFAULT_RUNS
from nljax.studies.dataset import build_dataset, describe_variables
from nljax.studies.estimator_registry import Estimator
from nljax.studies.experiment import Experiment
from nljax.studies.identity import build_identity
from nljax.studies.measures import Measure


def study(
    model: Attacker | Sequence[Attacker] | Mapping[Any, Attacker],
    coverage: Annotated[Numbers, "K N"] | Mapping[Any, Any],
    samples: Annotated[Numbers, " n"],
    *,
    share: Annotated[Numbers, " K"] | Mapping[Any, Numbers] | None = None,
    runs: int | float = DEFAULT_RUNS,
    seed: int = 0,
    estimators: Sequence[str] | Mapping[str, Estimator | str] = ("closed_form",),
    nests: Nests | Numbers | Attacker | None = None,
    known_gamma: bool | Sequence[bool] | np.ndarray = False,
    gamma_grid: Annotated[Numbers, " n"] | Mapping[Any, Numbers] | None = None,
    measures: Sequence[str] | Mapping[str, Measure | str] | None = None,
    keep: int | float = 0,
    reward: Annotated[Numbers, "#N"] | None = None,
    penalty: Annotated[Numbers, "#N"] | None = None,
    budget: Annotated[Numbers, ""] = 1.0,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    workers: int | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Draw `runs` sets of attacks at each sample size, estimate the attacker, and report errors.

    Args:
        model: The true attacker. A batch, list or mapping of them is the dimension `attacker`.
        coverage: A mapping of tables is the dimension `design`, and `share` may then be one too.
        samples: Attacks per coverage, one entry for each sample size to try.
        share: Each coverage's share of the attacks, if unequal; `samples` is then their mean.
        estimators: Names, or a mapping from names to functions. A function is traced, and called
            as `f(counts, coverage, nests)` on a batch of runs, with `gamma=` if γ is known.
        nests: Overrides the true nests for the estimators: other nests, or for `mle` an attacker
            of the family to fit.
        known_gamma: Whether estimators receive the true γ. A list makes this a dimension.
        gamma_grid: True values of γ: one list for all nests, or a list for each of some nests.
        measures: Any of "deviation", "covered", "divergence" and "rejects_logit", or a mapping
            from names to those or to functions `f(fit, truth, coverage)` of one run.
        keep: Adds the counts, estimates and measures of this many first runs.
        reward: With `penalty` and `budget`, as in `defend`: adds the variable `regret`.
        checkpoint: As in `simulate`, like `executor`, `workers` and `progress`.

    Examples:
        >>> import nljax as nl
        >>> result = nl.study(*nl.examples.two_by_two(), samples=[10**6, 10**8], known_gamma=True)
        >>> error = result.mse.sel(estimator="closed_form", parameter="w")
        >>> (error * result.samples).round(-3).values.tolist()
        [6000.0, 6000.0]
    """
    experiment = Experiment.from_arguments(
        model,
        coverage,
        samples,
        share=share,
        runs=runs,
        seed=seed,
        estimators=estimators,
        nests=nests,
        known_gamma=known_gamma,
        gamma_grid=gamma_grid,
        measures=measures,
        keep=keep,
        reward=reward,
        penalty=penalty,
        budget=budget,
    )
    descriptions = describe_variables(experiment)
    options = Options(checkpoint, executor, workers, progress)
    with start_job(experiment.job, options, lambda: build_identity(experiment)) as results:
        return build_dataset(experiment, descriptions, results)
