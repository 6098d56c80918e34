from pathlib import Path

import pandas as pd
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_defend_command_reads_shared_features_from_the_payoffs(tmp_path):
    names = {"target": {"cargo": "=cargo"}}
    attacks, payoffs = (
        pd.read_csv(EXAMPLES / f"{n}.csv").replace(names) for n in ("attacks", "payoffs")
    )
    fit = nl.fit(
        attacks.merge(payoffs), shared=["coverage", "penalty"], constants=False, method="mle"
    )
    fit.save(tmp_path / "fit.json")

    def run_command(table):
        table.to_csv(tmp_path / "payoffs.csv", sep=";")
        files = [str(tmp_path / name) for name in ("fit.json", "payoffs.csv")]
        return CliRunner().invoke(app, ["defend", *files, "--budget", "2", "--out", str(tmp_path)])

    assert "did you mean 'harbour'" in run_command(payoffs.replace("harbour", "harbor")).output
    assert "no row for target 'harbour'" in run_command(payoffs[:-1]).output
    output = run_command(payoffs).output
    ordered = payoffs.set_index("target").loc[fit.targets]
    w, weight = fit.coefficients.estimate
    model = nl.NestedLogit(
        [w] * 6, (weight * ordered.penalty).tolist(), fit.gamma.estimate.to_dict(), fit.nests
    )
    best = nl.defend(model, list(ordered.reward), list(ordered.penalty), 2)
    assert f"{best.value:.3g} under the plan" in output
    schedule = pd.read_csv(tmp_path / "schedule.csv", index_col="day")
    assert (schedule.columns[0], len(schedule), schedule.sum(axis=1).max()) == ("'=cargo", 30, 2)
    assert "exists already" in run_command(payoffs).output
