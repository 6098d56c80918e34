"""`nljax dynamic`."""

import functools
from typing import Annotated

import typer

import nljax as nl
from nljax import checks
from nljax.cli.output import (
    SUFFIXES,
    OutputDirectory,
    Overwrite,
    prepare_directory,
    print_text,
    report_errors,
    write_output,
)
from nljax.dynamic.play import MAX_EPISODES


def run_dynamic(
    out: OutputDirectory,
    games: Annotated[int, typer.Option(help="Random games per curve.")] = 128,
    episodes: Annotated[int, typer.Option(help="Episodes in each game.")] = 10_000,
    seed: int = 0,
    overwrite: Overwrite = False,
) -> None:
    """Learn while playing: four experiments on dynamic Stackelberg games."""
    # Importing xarray and Matplotlib at module level would slow every --help.
    from nljax.cli.dynamic_experiments import EXPERIMENTS, print_scores

    with report_errors():
        checks.check_count("--games", games)
        checks.check_count("--episodes", episodes, maximum=MAX_EPISODES)
        file_names = (name + suffix for name in EXPERIMENTS for suffix in SUFFIXES)
        prepare_directory(out, file_names, overwrite)
        tournament = functools.partial(nl.tournament, games=games, episodes=episodes, seed=seed)
        for name, run_experiment in EXPERIMENTS.items():
            result, figure = run_experiment(tournament)
            write_output(result, out / f"{name}.nc")
            write_output(result.mean("game").to_dataframe(), out / f"{name}.csv")
            write_output(figure, out / f"{name}.png")
            print_scores(result, name)
        print_text(f"Wrote {', '.join(EXPERIMENTS)} to {out}, each as netCDF, CSV and PNG.")
