"""Error hints name command-line options, and output is encodable on any console."""

import gc
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nljax.cli import app

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("defend fit_2.json payoffs_thousands.csv --budget 1", "set --decimal to"),
        ("fit percent.csv", "give --full-coverage"),
        ("fit percent.csv --weights period", "give --full-coverage"),
        ("fit percent.csv --full-coverage 20", "raise --full-coverage"),
        ("fit percent.csv --shared note", "in --categorical"),
        ("study study.toml --out results", "fit again without it"),
    ],
)
def test_hint_names_a_command_line_option(tmp_path, monkeypatch, command, hint):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TESTS / "tables/awkward/payoffs_thousands.csv", ".")
    for name in ("fit_2.json", "fit_3.json"):
        shutil.copy(TESTS / "kept" / name, ".")
    rows = "period,target,coverage,attacks,note\n1,a,34,1,1st\n1,b,0.5,0,2nd\n"
    Path("percent.csv").write_text(rows)
    toml = "# café\nattacker = 'fit_3.json'\ncoverage = []\nsamples = 1"
    Path("study.toml").write_text(toml, "utf-16")
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 1
    assert hint in result.output


@pytest.mark.parametrize("command", ["design --help", f"fit {TESTS.parent}/examples/attacks.csv"])
def test_greek_is_transliterated_on_a_cp1252_console(command):
    result = CliRunner(charset="cp1252").invoke(app, command.split())
    assert result.exit_code == 0
    assert "gamma" in result.output.replace("-gamma", "")


def test_in_process_command_does_not_freeze_the_gc():
    frozen_count = gc.get_freeze_count()
    CliRunner().invoke(app, "fit absent.csv")
    assert gc.get_freeze_count() == frozen_count
