"""Attacks that are recorded only where there is a patrol."""

import json

import pytest
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from tests.references import log_worlds
from tests.tables.samples import build_world_log


def test_patrol_only_records_are_rejected_without_detection(tmp_path):
    _, table, payoffs = build_world_log("snares")
    fit = nl.fit(table)
    assert "a plan needs detection" in " ".join(fit.findings)
    with pytest.raises(ValueError, match="Fit again with detection set to"):
        fit.defend(payoffs, 6)
    table.to_csv(tmp_path / "log.csv", index=False)
    options = ["--detection", "0", "--prevention", "0", "--horizon", "8", "--json"]
    saved = json.loads(CliRunner().invoke(app, ["fit", str(tmp_path / "log.csv"), *options]).stdout)
    assert saved["options"]["detection"] == saved["prevention"]["high"] == 0
    assert saved["horizon"] == 8
    assert saved["mean_slope"]["estimate"] < -1


def test_weak_slopes_are_rejected_without_detection():
    _, table, payoffs = build_world_log("weak_effect")
    table["attacks"] = log_worlds.make_world("weak_effect", 0, 30_000).counts.ravel()
    with pytest.raises(ValueError, match="cannot show that coverage deters"):
        nl.fit(table).defend(payoffs, 6)
    assert nl.fit(table, detection=1).defend(payoffs, 6).gain["mean"]["uniform"] > 0


def test_period_without_patrols_records_nothing():
    _, table, _ = build_world_log("snares")
    table.loc[table.period == 20, "coverage"] = 0
    with pytest.raises(ValueError, match=r"attack in period '20'.*detection above 0"):
        nl.fit(table, detection=0)
    table.loc[table.period == 20, "attacks"] = 0
    fit, recorded = nl.fit(table, detection=0), table.attacks.sum() / 51
    assert fit.ok
    assert 4 * recorded < fit.attacks_per_period < 7 * recorded  # The mean coverage is 0.2.
