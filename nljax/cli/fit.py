"""`nljax fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import nljax as nl
from nljax import checks
from nljax.cli.output import (
    DecimalMark,
    Overwrite,
    prepare_directory,
    print_text,
    report_errors,
    write_output,
)
from nljax.estimators.bounds import GAMMA_BOUNDS

Strings = list[str] | None
_DEFAULT_BOUNDS = ",".join(map(str, GAMMA_BOUNDS))


def _make_list_option(help_text: str) -> Any:
    return typer.Option(help=f"{help_text} May be repeated.")


def run_fit(
    file: Annotated[Path, typer.Argument(help="A table with a row per period and target.")],
    period: Annotated[list[str], _make_list_option("The period column.")] = ["period"],  # noqa: B006
    target: str = "target",
    attacks: Annotated[str, typer.Option(help="Counts, or the chosen target's name.")] = "attacks",
    coverage: Annotated[str, typer.Option(help="The coverage column.")] = "coverage",
    full_coverage: Annotated[
        float | None, typer.Option(help="Full coverage, in that column's units.")
    ] = None,
    incidents: Annotated[
        Path | None, typer.Option(help="A table with each attack's date and target.")
    ] = None,
    detection: Annotated[
        float | None, typer.Option(help="The fraction of attacks recorded without a patrol.")
    ] = None,
    prevention: Annotated[
        float | None, typer.Option(help="The fraction of deterred attacks that do not happen.")
    ] = None,
    horizon: Annotated[int, typer.Option(help="The periods after the log to plan for.")] = 4,
    drift: Annotated[bool, typer.Option(help="Let each target's risk change over time.")] = True,
    method: Annotated[
        str | None, typer.Option(help="pooled (the default with coverage) or mle.")
    ] = None,
    nest: Annotated[
        Strings, _make_list_option("A column, or NEST=MEMBER,MEMBER: targets or nests.")
    ] = None,
    shared: Annotated[Strings, _make_list_option("A feature with one coefficient.")] = None,
    per_target: Annotated[Strings, _make_list_option("FEATURE, or FEATURE=TARGET,TARGET.")] = None,
    constants: Annotated[str, typer.Option(help="all, none, or TARGET,TARGET.")] = "all",
    gamma: Annotated[Strings, _make_list_option("NEST=NUMBER to fix, NEST=NAME to share.")] = None,
    gamma_bounds: Annotated[str, typer.Option(help="LOW,HIGH or none.")] = _DEFAULT_BOUNDS,
    offset: Annotated[str | None, typer.Option(help="A column to add to the utility.")] = None,
    categorical: Annotated[Strings, _make_list_option("A column of numeric labels.")] = None,
    weights: Annotated[str | None, typer.Option(help="A column of survey weights.")] = None,
    cluster: Annotated[Strings, _make_list_option("A column to cluster errors by.")] = None,
    available: Annotated[str | None, typer.Option(help="A column of 1 and 0.")] = None,
    decimal: DecimalMark = None,
    held_out: Annotated[bool, typer.Option("--held-out", help="Also cross-validate.")] = False,
    folds: Annotated[int, typer.Option(help="Cross-validation folds for --held-out.")] = 5,
    json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    out: Annotated[Path | None, typer.Option(help="Directory for fit.json, shares.png.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a nested logit to an attack log, or to any choice data."""
    with report_errors():
        checks.check_count("--folds", folds, minimum=2)
        if out:
            prepare_directory(out, ["fit.json", "shares.png"], overwrite)
        bounds = None
        if gamma_bounds.lower() != "none":
            bounds = [_parse_scalar(bound) for bound in _split_commas(gamma_bounds)]
            checks.check_positive("--gamma-bounds", bounds)
        fit = nl.fit(
            file,
            period=_parse_names(period),
            target=target,
            attacks=attacks,
            coverage=coverage,
            full_coverage=full_coverage,
            incidents=incidents,
            detection=detection,
            prevention=prevention,
            horizon=horizon,
            drift=drift,
            method=method,
            nests=_parse_nests(nest) if nest else None,
            shared=_parse_names(shared),
            per_target=per_target and {k: v or True for k, v in _parse_lists(per_target).items()},
            constants={"all": True, "none": False}.get(constants.lower(), _split_commas(constants)),
            gamma={k: _parse_scalar(v) for k, v in _parse_pairs("--gamma", gamma or [])},
            gamma_bounds=bounds,
            offset=offset,
            categorical=_parse_names(categorical),
            weights=weights,
            cluster=_parse_names(cluster),
            available=available,
            decimal=decimal,
        )
        if out:
            fit.save(out / "fit.json", overwrite=True)
            write_output(nl.plot.shares(fit), out / "shares.png")
        print_text(fit.to_json() if json else fit.summary())
        if held_out:
            scores = fit.held_out(file, folds, incidents=incidents).round(3).to_string()
            print_text(f"\nOn periods left out of the fit (higher is better):\n{scores}", err=json)
    raise typer.Exit(not fit.ok)


def _parse_nests(entries: list[str]) -> str | dict[str, list[str]]:
    if len(entries) == 1 and "=" not in entries[0]:
        return entries[0]
    _parse_pairs("--nest", entries)
    return _parse_lists(entries)


def _parse_lists(entries: list[str]) -> dict[str, list[str]]:
    """Parse entries of the form NAME=A,B. A repeated NAME extends its list."""
    lists: dict[str, list[str]] = {}
    for name, _, members in (entry.partition("=") for entry in entries):
        lists.setdefault(name, []).extend(_split_commas(members))
    return lists


def _parse_names(entries: Strings) -> Any:
    """Flatten the comma-separated values of a repeated option."""
    return entries and [name for names in entries for name in _split_commas(names)]


def _split_commas(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _parse_pairs(option: str, entries: list[str]) -> list[list[str]]:
    for pair in entries:
        if "=" not in pair:
            raise ValueError(f"{option} takes NEST=..., not {pair!r}.")
    return [pair.split("=", 1) for pair in entries]


def _parse_scalar(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
