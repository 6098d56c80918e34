"""`nljax defend`."""

import datetime
import secrets
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import nljax as nl
from nljax import checks
from nljax.cli.output import (
    DecimalMark,
    OutputDirectory,
    Overwrite,
    encode_output,
    prepare_directory,
    print_table,
    print_text,
    report_errors,
)
from nljax.storage import write_atomically

_FILE_NAMES = (
    "brief.html",
    "coverage.csv",
    "roster.csv",
    "schedule.csv",
    "totals.csv",
    "coverage.png",
    "budget.png",
)
_MAX_PRINTED_ROWS = 40
_PLAN_HEADERS = {
    "current": "coverage now",
    "planned": "planned",
    "proposed": "proposed",
    "current_share": "attacks now",
    "planned_share": "attacks then",
    "proposed_share": "if proposed",
}


def run_defend(
    fit: Annotated[Path, typer.Argument(help="The fit.json that nljax fit wrote.")],
    payoffs: Annotated[Path, typer.Argument(help="A table with target, reward and penalty.")],
    budget: Annotated[
        float | None,
        typer.Option(
            help="The maximum sum of the coverages. Required unless --evaluate is given, "
            "where it defaults to the sum of that plan."
        ),
    ] = None,
    evaluate: Annotated[
        Path | None,
        typer.Option(
            metavar="PLAN", help="Your own plan to compare: a table with target and coverage."
        ),
    ] = None,
    days: Annotated[int, typer.Option(help="The length of the roster.")] = 30,
    start: Annotated[
        datetime.datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="The roster's first day; by default tomorrow."),
    ] = None,
    balanced: Annotated[
        bool,
        typer.Option(
            "--balanced",
            help="Keep each target's total within one day of the plan. "
            "The roster's last days become easier to predict.",
        ),
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Makes the roster reproducible.")] = None,
    deterrence: Annotated[
        bool, typer.Option(help="Assume that coverage deters attacks on average.")
    ] = True,
    decimal: DecimalMark = None,
    out: OutputDirectory = Path("plan"),
    overwrite: Overwrite = False,
) -> None:
    """Optimize the coverage against a fitted attacker, and sample a roster that realises it."""
    # Importing pandas and Matplotlib at module level would slow every --help.
    import pandas as pd

    from nljax.plot.budget import compute_budget_curve, plot_budget_curve

    with report_errors():
        start_date = start.date() if start else datetime.date.today() + datetime.timedelta(1)
        days = checks.check_count("--days", days, maximum=(datetime.date.max - start_date).days)
        # An attacker who can guess the seed knows the patrols.
        seed = secrets.randbits(63) if seed is None else checks.check_seed("--seed", seed)
        options: dict[str, Any] = {"deterrence": deterrence, "decimal": decimal}
        if evaluate is not None:
            advice = nl.load(fit).evaluate_plan(payoffs, evaluate, budget, **options)
        elif budget is not None:
            advice = nl.load(fit).defend(payoffs, budget, **options)
        else:
            raise ValueError("--budget is required unless --evaluate gives a plan.")
        prepare_directory(out, _FILE_NAMES, overwrite)

        table, names = advice.targets, advice.targets.index.to_numpy()
        key = jax.random.key(seed)
        patrols = nl.schedule(key, table.planned, days, groups=advice.groups, balanced=balanced)
        patrols = np.asarray(patrols)
        dates = pd.Index([start_date + datetime.timedelta(day) for day in range(days)], name="date")
        roster = pd.DataFrame([dict(enumerate(names[row])) for row in patrols], dates)
        schedule = pd.DataFrame(1 * patrols, pd.RangeIndex(1, days + 1, name="day"), names)
        totals = (days * table.planned).to_frame("planned_days")
        totals["rostered_days"] = patrols.sum(0)
        budget_curve = compute_budget_curve(advice)
        contents = (
            nl.render_brief(advice, budget_curve=budget_curve).encode(),
            encode_output(table.round(6), ".csv"),
            encode_output(roster.rename(columns=lambda index: f"patrol {index + 1}"), ".csv"),
            encode_output(schedule, ".csv"),
            encode_output(totals.round(6), ".csv"),
            encode_output(nl.plot.coverage(advice), ".png"),
            encode_output(plot_budget_curve(budget_curve, advice.budget), ".png"),
        )
        for name, content in zip(_FILE_NAMES, contents, strict=True):
            write_atomically(out / name, content)

        _print_plan(table)
        _print_totals(totals, days, balanced)
        print_text(advice.summary())
        print_text(f"Wrote {', '.join(_FILE_NAMES)} to {out}.")


def _print_plan(table: Any) -> None:
    top_rows = table.filter(_PLAN_HEADERS).nlargest(_MAX_PRINTED_ROWS, "planned")
    header = ["target", *top_rows.columns.map(_PLAN_HEADERS)]
    cells = top_rows.map(lambda share: "-" if np.isnan(share) else f"{share:.1%}")
    print_table("The plan" + _describe_truncation(len(table)), header, cells.itertuples())


def _print_totals(totals: Any, days: int, balanced: bool) -> None:
    top_rows = totals.nlargest(_MAX_PRINTED_ROWS, "planned_days").itertuples()
    rows = ((name, f"{planned:.1f}", str(rostered)) for name, planned, rostered in top_rows)
    kind = "balanced" if balanced else "independent"
    title = f"The {days:,}-day roster of {kind} days" + _describe_truncation(len(totals))
    print_table(title, ["target", "planned days", "rostered days"], rows)


def _describe_truncation(target_count: int) -> str:
    if target_count <= _MAX_PRINTED_ROWS:
        return ""
    return f", at the {_MAX_PRINTED_ROWS} of {target_count:,} targets with the highest coverage"
