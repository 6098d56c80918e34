"""Users' labels are never interpreted as formulas, terminal codes, markup or mathtext."""

import codecs
import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from nljax.cli.output import encode_csv, print_table
from nljax.escaping import escape_controls

EXAMPLES = Path(__file__).parents[2] / "examples"
LABEL = "=\x1b[2J[/b]:smile:$^$"
ESCAPED = r"=\x1b[2J[/b]:smile:$^$"

# A control character in a figure has no glyph, and Matplotlib's warning would print it.
pytestmark = pytest.mark.filterwarnings("error:Glyph")


def run_command(*arguments):
    """With `color`, Typer keeps escape codes as it does on a terminal."""
    result = CliRunner().invoke(app, list(map(str, arguments)), color=True, catch_exceptions=False)
    assert "\x1b[2J" not in result.output
    return result.output


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


@pytest.mark.parametrize("label", ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_csv_escapes_formulas_in_index_header_and_cells(label):
    frame = pd.DataFrame({label: [label], "number": [-1.5]}, pd.Index([label], name=label))
    escaped = f"'{label}"
    assert parse_csv(encode_csv(frame)) == [[escaped] * 2 + ["number"], [escaped] * 2 + ["-1.5"]]


@pytest.mark.parametrize("label", ["-1", "+0.5", "a=b", 'a,"b"', "a\r=1", "a\nb", "Zürich"])
def test_csv_preserves_other_labels(label):
    content = encode_csv(pd.DataFrame({"day": [np.nan]}, pd.Index([label], name="day")))
    assert parse_csv(content) == [["day", "day"], [label, ""]]
    assert content.startswith(codecs.BOM_UTF8) == (label == "Zürich")


def test_only_control_characters_are_escaped():
    assert escape_controls("\x1b\x07\r\n\x9b\u202e") == r"\x1b\x07\r\n\x9b\u202e"
    text = "Zürich 東京\u00a0\u200c C:\\logs"
    assert escape_controls(text) == text


def test_table_prints_title_header_and_cells_literally(capsys):
    print_table(LABEL, [LABEL], [[LABEL]])
    assert capsys.readouterr().out.count(ESCAPED) == 3


def test_error_message_escapes_a_path(tmp_path):
    assert r"\x1b[2J.csv" in run_command("fit", tmp_path / "\x1b[2J.csv")


def test_fit_and_defend_keep_labels_literal(tmp_path):
    for name in ("attacks.csv", "payoffs.csv"):
        table = pd.read_csv(EXAMPLES / name).replace({"cargo": LABEL, "air": LABEL})
        table.to_csv(tmp_path / name, index=False)
    output = run_command("fit", tmp_path / "attacks.csv", "--out", tmp_path)
    assert f"γ:{ESCAPED}" in output
    assert "\x1b" not in repr(nl.load(tmp_path / "fit.json"))

    files = tmp_path / "fit.json", tmp_path / "payoffs.csv"
    assert ESCAPED in run_command("defend", *files, "--budget", 6, "--out", tmp_path)
    for name in ("coverage.csv", "roster.csv", "schedule.csv"):
        cells = np.ravel(parse_csv((tmp_path / name).read_bytes())).tolist()
        assert {cell for cell in cells if LABEL in cell} == {f"'{LABEL}"}


def test_study_keeps_labels_literal(tmp_path, paper):
    model, coverage = paper
    label = json.dumps(LABEL)
    attacker = f"""
        w = {model.w.tolist()}
        c = {model.c.tolist()}
        nests = [{label}, {label}, "rail", "rail"]
        gamma = {{ {label} = 1.5, rail = 2 }}
    """
    settings = f"""
        samples = [1e6]
        runs = 20
        keep = 20
        coverage = {np.asarray(coverage).tolist()}
        estimators = {{ {label} = "closed_form" }}
        gamma_grid = [1, 2]
        [attacker.{label}] {attacker}
        [attacker.other] {attacker}
    """
    (tmp_path / "study.toml").write_text(settings)
    assert ESCAPED in run_command("study", tmp_path / "study.toml", "--out", tmp_path)
    for name in ("convergence.csv", "gamma_sweep.csv"):
        table = pd.read_csv(tmp_path / name)
        assert set(table.estimator) == {f"'{LABEL}"}
        assert set(table.attacker) == {f"'{LABEL}", "other"}


def test_array_fit_summary_escapes_nest_labels(paper):
    model, coverage = paper
    fit = nl.closed_form(10**6 * model.probs(coverage), coverage, [LABEL, LABEL, "rail", "rail"])
    assert f"gamma[{ESCAPED}]" in fit.summary()


def test_error_message_escapes_a_row_label():
    table = pd.read_csv(EXAMPLES / "attacks.csv").rename(index={0: LABEL})
    table.loc[LABEL, "target"] = None
    with pytest.raises(ValueError, match="has no 'target'") as error:
        nl.fit(table)
    assert f"Row {ESCAPED} " in str(error.value)
