"""A study's identity in a checkpoint, and the decoder for checkpoint formats 1 and 2."""

import functools
import zlib
from typing import Any

import jax
import numpy as np

from nljax._backend.analysis import analyze_value
from nljax.choice.model import is_nested_logit
from nljax.choice.nests import Nests
from nljax.estimators.fit import Status
from nljax.montecarlo.histograms import BINS
from nljax.montecarlo.job import Identity
from nljax.montecarlo.moments import Moments
from nljax.montecarlo.summary import Record, Summary
from nljax.montecarlo.trial import get_data
from nljax.studies.estimation_errors import FIRST_RUN_COUNT, PARAMETERS
from nljax.studies.estimator_registry import find_name, get_nests, identify_estimator
from nljax.studies.experiment import Experiment
from nljax.studies.measures import LIKELIHOOD_MEASURES, MEASURES

REVISIONS = {
    "sample": 1,
    "closed_form": 1,
    "gls": 2,
    "mle": 3,
    "mle_lbfgs": 1,
    "pooled": 2,
    "defend": 4,
}
"""Raise a function's revision whenever its results change by more than rounding."""


def build_identity(experiment: Experiment) -> Identity:
    trial, truths, designs = experiment.trial, experiment.truths, experiment.designs
    measures = {label: find_name(MEASURES, f) for label, f in trial.measures.items()}
    # A setting that formats 1 and 2 lack is None unless it is used.
    settings = {
        "model": _describe_values(truths.labels, list(map(_describe_attacker, truths.attackers))),
        "coverage": _describe_values(designs.labels, [design.coverage for design in designs.items]),
        "samples": experiment.samples,
        "share": _describe_values(designs.labels, [design.share for design in designs.items]),
        "seed": experiment.seed,
        "estimators": {name: identify_estimator(f) for name, f in experiment.estimators.items()},
        "nests": getattr(get_nests(trial.nests), "index", trial.nests),
        "known_gamma": experiment.known_gamma,
        "gamma_grid": truths.gamma_grid,
        "measures": [measures, experiment.job.measure_shapes] if measures else None,
        "keep": experiment.keep or None,
        "reward, penalty or budget": experiment.payoffs,
    }
    used = {"sample", *(method.algorithm for method in trial.methods)}
    used |= {"mle" for measure in trial.measures.values() if measure in LIKELIHOOD_MEASURES}
    used |= set() if experiment.payoffs is None else {"defend"}
    revisions = {name: number for name, number in REVISIONS.items() if name in used}
    decode_legacy = functools.partial(_decode_legacy_summary, experiment.job.programs[0].layout)
    return Identity(settings, revisions if experiment.is_builtin else None, decode_legacy)


def _describe_values(labels: list[Any] | None, values: list[Any]) -> Any:
    return values[0] if labels is None else [labels, analyze_value(jax.tree.leaves(values)).digest]


def _describe_attacker(attacker: Any) -> list[Any]:
    """The rest of a custom attacker is covered by the program's digest."""
    nests: Nests | None = attacker.nests if is_nested_logit(attacker) else None
    return get_data(attacker) + ([np.array(nests.index)] if nests else [])


def _decode_legacy_summary(layout: Record, packed: bytes) -> Summary:
    """`packed` holds the (index, value) pairs of a sparse table with a row for each method."""
    method_count, target_count = layout.totals.deviation.w.shape
    bins = BINS // 2  # The bins of positive values, which come first.
    widths = {
        "statuses": len(Status),
        "error": len(PARAMETERS),
        "error_squared": len(PARAMETERS),
        "w": target_count,
        "c": target_count,
        "gamma": layout.totals.deviation.gamma.shape[1],
        "histograms": len(PARAMETERS) * bins,
        "first_runs": len(PARAMETERS) * FIRST_RUN_COUNT,
    } | dict.fromkeys(["utility_error", "regret", "non_rum", "on_bound"], 1)
    ends = np.cumsum(list(widths.values()))
    entries = np.frombuffer(zlib.decompress(packed), [("index", "<i4"), ("sum", "<f8")])
    table = np.bincount(entries["index"], entries["sum"], method_count * ends[-1])
    columns = dict(zip(widths, np.hsplit(table.reshape(method_count, -1), ends[:-1]), strict=True))

    # The remaining columns are the fields of `Terms`, in order.
    histograms, regret = columns.pop("histograms"), columns.pop("regret")
    totals = np.concatenate([column.ravel() for column in columns.values()])
    summary = Summary.make_empty(layout)._replace(totals=totals)
    counts = np.pad(histograms.reshape(-1, bins), [(0, 0), (0, bins)]).ravel().astype(int)
    coarse = summary.coarse._replace(indices=np.flatnonzero(counts), counts=counts[counts > 0])
    if "regret" in layout.moments:  # Its sum of squares was not stored.
        usable, sum_squares = columns["statuses"][:, Status.OK], np.full(method_count, np.nan)
        summary = summary._replace(moments=Moments(usable, regret[:, 0], sum_squares))
    return summary._replace(coarse=coarse)
