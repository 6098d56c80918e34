"""Assemble a study's statistics and inputs into an xarray Dataset."""

import re
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
import xarray as xr

from nljax.choice.model import NestedLogit
from nljax.estimators.fit import Status
from nljax.montecarlo import variables
from nljax.montecarlo.levels import find_first_indices, group_by_kind
from nljax.montecarlo.runner import Results
from nljax.montecarlo.variables import Arrays, Descriptions, concatenate_padded, label_variables
from nljax.montecarlo.workers import FinishedPoints
from nljax.studies import estimation_errors, limits, measures
from nljax.studies.cases import GammaAxis
from nljax.studies.estimator_registry import get_nests
from nljax.studies.experiment import Experiment

_PARAMETER_AXES = {"w": ["target"], "c": ["target"], "gamma": ["nest"]}

_PER_PARAMETER_MEASURES = measures.compute_deviation, measures.compute_covered

_DESCRIPTIONS: Descriptions = {
    "rho": ([], "smallest attack probability"),
    "crlb": (["parameter"], "Cramér–Rao bound on mse, for unbiased estimators"),
    "counts_runs": (["kept", "strategy", "target"], "attacks in each of the first runs"),
    "coverage": (["strategy", "target"], ""),
    "share": (["strategy"], ""),
    "optimum": ([], "value of the best plan against the truth"),
    "optimum_bound": ([], "no plan is worth more; infinite without a certificate"),
}

_RESERVED_NAMES = """attacker budget coverage crlb design estimator fitted_nest kept known_gamma
level nest optimum optimum_bound parameter penalty reason reward rho run runs_held samples share
strategy target target_nest true_c true_gamma true_w counts_runs"""


def describe_variables(experiment: Experiment) -> Descriptions:
    """The variables that each estimator has. A measure whose names collide is rejected."""
    trial, layouts = experiment.trial, [program.layout for program in experiment.job.programs]
    descriptions = dict(estimation_errors.VARIABLES)
    for name, rank in variables.get_ranks(x.kept[1] for x in layouts if trial.keeps_runs).items():
        axes = _get_parameter_axes(experiment, name) or variables.name_axes(name, rank - 1)
        if name == "gamma" and trial.nests is not None:
            axes = ["fitted_nest"]
        descriptions[f"{name}_runs"] = ["kept", *axes], "estimate in each of the first runs"

    prefixes = [f"{name}_" for name, f in trial.measures.items() if f in _PER_PARAMETER_MEASURES]
    used_names = {*descriptions, *_RESERVED_NAMES.split(), *_get_case_coords(experiment)}
    for name, rank in variables.get_ranks(layout.moments for layout in layouts).items():
        parameter = next((name.removeprefix(x) for x in prefixes if name.startswith(x)), "")
        axes = _get_parameter_axes(experiment, parameter) or variables.name_axes(name, rank - 1)
        descriptions |= (added := variables.describe_measure(name, axes, trial.keeps_runs))
        variables.reserve_names(used_names, name, added)
    return descriptions


def _get_parameter_axes(experiment: Experiment, parameter: str) -> list[str] | None:
    """Of a nested logit's `parameter`; None if a custom attacker has one of that name."""
    attackers = [*experiment.truths.attackers.stacks, experiment.trial.nests]
    custom = (x for x in attackers if x is not None and get_nests(x) is None)
    is_custom = any(parameter in estimation_errors.get_parameters(x) for x in custom)
    return None if is_custom else _PARAMETER_AXES.get(parameter)


def build_dataset(
    experiment: Experiment, descriptions: Descriptions, results: Results
) -> xr.Dataset:
    """The limits are computed first, so that they compile concurrently with the runs."""
    cases, sizes = _get_case_coords(experiment), {"samples": experiment.samples}
    flags = {"known_gamma": experiment.known_gamma} if experiment.known_gamma.ndim else {}
    grid = {"estimator": list(experiment.estimators), **flags, **cases, **sizes}
    rho, crlb = limits.compute_limits(experiment)

    arrays = variables.merge_points(_compute_variables(experiment, results))
    arrays = variables.drop_complete_run_counts(arrays, experiment.runs)
    counts = {"counts_runs": arrays.pop("counts_runs")} if experiment.keep else {}
    by_method = {name: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for name, x in arrays.items()}
    data_vars = label_variables(by_method, descriptions | variables.RUNS_HELD, grid)
    data_vars |= label_variables({"rho": rho.ravel()}, _DESCRIPTIONS, cases)
    crlb_grid = flags | cases | sizes
    data_vars |= label_variables({"crlb": crlb.reshape(-1, 3)}, _DESCRIPTIONS, crlb_grid)
    data_vars |= label_variables(counts, _DESCRIPTIONS, cases | sizes)
    data_vars |= _label_truths(experiment, cases) | _label_designs(experiment)
    data_vars |= _label_payoffs(experiment, cases)

    coords = {"known_gamma": experiment.known_gamma, **grid, **_get_label_coords(experiment)}
    attrs = {"runs": experiment.runs, "seed": experiment.seed}
    return variables.build_dataset(data_vars, coords, results, **attrs)


def _compute_variables(
    experiment: Experiment, results: Results
) -> Generator[tuple[np.ndarray, Arrays]]:
    """Each batch's point indices, and its arrays on the axes (points, methods), except counts."""
    job, known_gamma = experiment.job, np.array([m.known_gamma for m in experiment.trial.methods])
    nests = [get_nests(experiment.get_point(i).truth) for i in find_first_indices(job.kinds)]
    for batch in results.batches:
        statistics, layout = batch.statistics, job.programs[batch.kind].layout
        values = estimation_errors.compute_error_arrays(
            statistics.totals, statistics.coarse, nests[batch.kind], known_gamma
        )
        for name in statistics.moments:
            values |= variables.get_measure_arrays(name, statistics, layout, batch.runs)
        if experiment.payoffs is not None:
            values["regret"] = np.where(values["failed"] > 0.5, np.nan, values["regret"])
        values["runs_held"] = np.repeat(batch.runs[:, None], len(known_gamma), 1)
        yield batch.points, values | _get_kept_runs(batch)


def _get_kept_runs(batch: FinishedPoints) -> Arrays:
    if batch.statistics.kept is None:
        return {}
    measures, estimates, counts = batch.statistics.kept
    by_method = {f"{name}_runs": x.swapaxes(1, 2) for name, x in (measures | estimates).items()}
    return by_method | {"counts_runs": counts}


def _get_case_coords(experiment: Experiment) -> dict[str, Any]:
    """The dimensions that lie between the methods and the sample sizes."""
    labels = {"attacker": experiment.truths.labels, "design": experiment.designs.labels}
    grid = {_name_dimension(x, experiment): x.values for x in experiment.truths.gamma_grid}
    return {name: values for name, values in labels.items() if values is not None} | grid


def _name_dimension(axis: GammaAxis, experiment: Experiment) -> str:
    """`gamma`, or `gamma_` and a nest's label; its index if netCDF cannot store the labels."""
    if axis.nest is None:
        return "gamma"
    labels = experiment.truths.attackers[0].nests.labels
    is_valid_name = all(re.fullmatch(r"[\w -]*\w", str(label)) for label in labels)
    return f"gamma_{labels[axis.nest] if is_valid_name else axis.nest}"


def _get_label_coords(experiment: Experiment) -> dict[str, Any]:
    labels: dict[str, Any] = {
        "parameter": list(estimation_errors.PARAMETERS),
        "run": np.arange(estimation_errors.FIRST_RUN_COUNT),
        "reason": [status.name.lower() for status in Status][1:],
    }
    names = {nests.labels for nests in map(get_nests, experiment.truths.attackers.stacks) if nests}
    if len(names) == 1:
        labels["nest"] = list(names.pop())
    if experiment.keep and (fitted := get_nests(experiment.trial.nests)):
        labels["fitted_nest"] = list(fitted.labels)
    return labels


def _label_truths(experiment: Experiment, cases: dict[str, Any]) -> dict[str, Any]:
    """Empty unless all true attackers are nested logits."""
    truths, attackers = experiment.truths, experiment.truths.attackers
    if not all(isinstance(stack, NestedLogit) for stack in attackers.stacks):
        return {}

    def get_target_arrays(stack: Any) -> Arrays:
        nest_labels = np.array(stack.nests.labels)[stack.nests.of_target]
        target_nest = np.broadcast_to(nest_labels, stack.w.shape)
        return {"true_w": stack.w, "true_c": stack.c, "target_nest": target_nest}

    by_kind = map(get_target_arrays, attackers.stacks)
    arrays = variables.merge_points(zip(group_by_kind(attackers.kinds), by_kind, strict=True))
    gamma = variables.merge_points(
        (indices, {"true_gamma": truths.get_batch(indices).gamma})
        for indices in group_by_kind(truths.kinds)
    )
    attacker_coords = {name: x for name, x in cases.items() if name == "attacker"}
    grid = {name: x for name, x in cases.items() if name != "design"}
    by_target = label_variables(arrays, dict.fromkeys(arrays, (["target"], "")), attacker_coords)
    return by_target | label_variables(gamma, {"true_gamma": (["nest"], "")}, grid)


def _label_designs(experiment: Experiment) -> dict[str, Any]:
    designs, labels = experiment.designs
    arrays = {"share": concatenate_padded([design.share[None] for design in designs])}
    if all(getattr(design.coverage, "shape", None) == design.counts_shape for design in designs):
        arrays["coverage"] = concatenate_padded([design.coverage[None] for design in designs])
    return label_variables(arrays, _DESCRIPTIONS, {} if labels is None else {"design": labels})


def _label_payoffs(experiment: Experiment, cases: dict[str, Any]) -> dict[str, Any]:
    if (payoffs := experiment.payoffs) is None:
        return {}
    plans = map(experiment.get_best_plan, range(len(experiment.truths.kinds)))
    _, value, bound = jax.tree.map(lambda *leaves: np.array(leaves), *plans)
    grid = {name: x for name, x in cases.items() if name != "design"}
    return label_variables({"optimum": value, "optimum_bound": bound}, _DESCRIPTIONS, grid) | {
        "reward": ("target", payoffs.reward),
        "penalty": ("target", payoffs.penalty),
        "budget": ((), payoffs.limits.budget),
    }
