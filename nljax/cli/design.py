"""`nljax design`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import nljax as nl
from nljax import checks
from nljax.choice.model import NestedLogit, require_model
from nljax.cli import settings
from nljax.cli.output import print_table, print_text, report_errors
from nljax.planning.design import sample_prior_attackers

_DRAW_COUNT = 8
"""Posterior draws taken from a pooled fit. The cost of the search is linear in their number."""


def run_design(
    file: Annotated[
        Path | None, typer.Argument(help="A saved fit, or TOML with an attacker; else the paper's.")
    ] = None,
    nests: Annotated[
        str | None, typer.Option(help="For an unknown attacker, each target's nest: air,air,rail.")
    ] = None,
    coverages: int = 3,
    budget: Annotated[float, typer.Option(help="The maximum sum of each coverage.")] = 1.0,
    lower: Annotated[float, typer.Option(help="The minimum coverage of any target.")] = 0.0,
    upper: Annotated[float, typer.Option(help="The maximum coverage of any target.")] = 1.0,
    error: Annotated[float, typer.Option(help="The maximum error in u and in γ.")] = 0.1,
    confidence: float = 0.95,
    known_gamma: Annotated[bool, typer.Option("--known-gamma")] = False,
    equal_shares: Annotated[bool, typer.Option("--equal-shares")] = False,
) -> None:
    """Find the most informative coverages, and the number of attacks that they need."""
    with report_errors():
        checks.check_probability("--confidence", confidence)
        checks.check_positive("--error", error)
        if file and nests:
            raise ValueError("Give either a file or --nests, not both.")
        target_names = None
        if file and file.suffix.lower() == ".json":
            fit = nl.load(file)
            model, target_names = _extract_attackers(fit), fit.targets
        elif nests:
            model = sample_prior_attackers([name.strip() for name in nests.split(",")])
        else:
            model = settings.read_attacker(file) if file else nl.examples.two_by_two()[0]
        options = {"lower": lower, "upper": upper, "equal_shares": equal_shares}
        design = nl.design(model, coverages, budget, known_gamma=known_gamma, **options)
        rows = []
        for target, nest in enumerate(np.array(model.nests.labels)[model.nests.of_target]):
            name = target_names[target] if target_names else str(target)
            rows.append([name, str(nest), *map("{:.3f}".format, design.coverage[:, target])])
        rows.append(["share of attacks", "", *(f"{share:.1%}" for share in design.share)])
        header = ["target", "nest", *map(str, range(1, coverages + 1))]
        print_table("The best coverages", header, rows)

        attackers = [model[i] for i in range(*model.batch)] if model.batch else [model]
        learned = ["utility"] if known_gamma or model.nests.lone.all() else ["utility", "gamma"]
        print_text(f"Total attacks for errors up to {error:g} at confidence {confidence:.4g}:")
        for parameter in learned:
            options = {"parameter": parameter, "known_gamma": known_gamma, "share": design.share}
            samples = (
                nl.samples_needed(attacker, design.coverage, error, confidence, **options)
                for attacker in attackers
            )
            totals = [coverages * count for count in samples]
            note = f" (median of plausible attackers; at most {max(totals):,})" * bool(model.batch)
            print_text(f"  in {parameter}: {np.median(totals):,.0f}{note}")


def _extract_attackers(fit: Any) -> NestedLogit:
    """Return the fit's attackers at its mean features, or else prior draws for its nests."""
    try:
        model = fit.model if fit.usual is None else fit.plausible(fit.usual)
        require_model(model, "design")
    except ValueError:
        cause = "has nests within nests" if fit.parents else "gives no attacker to design for"
        print_text(f"This fit {cause}, so only each target's innermost nest is used.")
        return sample_prior_attackers(fit.nests)
    model = model[:_DRAW_COUNT] if model.batch else model
    return NestedLogit(model.w, model.c, model.gamma, model.nests)
