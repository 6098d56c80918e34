"""Which studies `nljax study` runs: the paper's, or a TOML file's."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

import nljax as nl
from nljax.cli import settings
from nljax.studies.estimator_registry import check_estimators

Studies = dict[str, dict[str, Any]]
"""For each name, the arguments of `nl.study`."""

STUDY_NAMES = ("convergence", "estimators", "designed", "gamma_sweep")
"""The file stems of all studies that the command can write."""

_ESTIMATOR_OPTIONS = {
    "closed_form": ["smoothing"],
    "logit": ["smoothing"],
    "gls": ["gamma_bounds"],
    "mle": ["gamma_bounds", "starts", "max_steps"],
    "mle_lbfgs": ["gamma_bounds", "max_steps"],
}
_OPTIONAL_KEYS = [
    *("reward", "penalty", "budget", "share", "runs", "seed", "estimators", "known_gamma"),
    *("gamma_grid", "nests", "measures", "keep", *_ESTIMATOR_OPTIONS),
]


def build_paper_studies() -> Studies:
    paper = dict(zip(("model", "coverage"), nl.examples.two_by_two(), strict=True))
    larger = dict(zip(paper, nl.examples.random_instance([4, 4, 4]), strict=True))
    sizes, gammas = [10**power for power in range(2, 10)], list(range(1, 17))
    design = nl.design(nl.examples.two_by_two()[0])
    designed = paper | {"coverage": design.coverage, "share": design.share, "estimators": ["gls"]}
    return {
        "convergence": paper | {"samples": sizes, "runs": 10**6, "known_gamma": [True, False]},
        "estimators": larger | {"samples": sizes[:-1], "estimators": ["closed_form", "gls", "mle"]},
        "designed": designed | {"samples": sizes},
        "gamma_sweep": paper
        | {"samples": 10**7, "known_gamma": True, "gamma_grid": {0: gammas, 1: gammas}},
    }


def read_studies(path: Path) -> Studies:
    """Return a convergence study at the attacker's γ, and a sweep if the file has `gamma_grid`."""
    arguments = settings.read_settings(path, ["coverage", "samples"], _OPTIONAL_KEYS)
    estimators = check_estimators(arguments.get("estimators", "closed_form"))
    for name in _ESTIMATOR_OPTIONS.keys() & arguments.keys():
        options = arguments.pop(name)
        settings.require_keys(options, f"[{name}]", [], _ESTIMATOR_OPTIONS[name])
        if name not in estimators:
            raise ValueError(f"{path} has options for {name}; add {name!r} to its estimators.")
        if options.get("gamma_bounds") is False:  # TOML has no None.
            options["gamma_bounds"] = None
        estimators[name] = functools.partial(estimators[name], **options)
    attacker = arguments["model"]
    models = list(attacker.values()) if isinstance(attacker, dict) else [attacker]
    grid = settings.convert_nest_keys(arguments.pop("gamma_grid", None), models[0].nests)
    if "measures" in arguments and not all(isinstance(model, nl.NestedLogit) for model in models):
        measures = ["divergence", *np.ravel(arguments["measures"]).tolist()]
        arguments["measures"] = list(dict.fromkeys(measures))
    studies = {"convergence": arguments | {"estimators": estimators}}
    if grid is not None:
        if isinstance(grid, dict) and len(grid) not in (1, 2):
            raise ValueError("gamma_grid must name one or two nests, so that it can be drawn.")
        studies["gamma_sweep"] = studies["convergence"] | {"gamma_grid": grid}
    return studies
