import errno
import re
import signal
import subprocess
import sys
from concurrent.futures import CancelledError
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import LocalCluster
from matplotlib.figure import Figure
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from nljax.montecarlo import block

STUDY_TOML = """\
samples = [1e4, 1e6]
runs = 300
known_gamma = [true, false]
gamma_grid = { 0 = [1, 4] }
coverage = [[0.25, 0.25, 0.25, 0.25], [0.4, 0.2, 0.2, 0.2], [0.15, 0.2, 0.3, 0.35]]

[attacker]
w = [-2, 3, -1, 1.5]
c = [0.3, -0.2, 0.6, -0.5]
gamma = [1.5, 2]
nests = [0, 0, 1, 1]
"""
NO_GRID_TOML = STUDY_TOML.replace("gamma_grid", "# gamma_grid")


@pytest.fixture(autouse=True)
def blank_figures(monkeypatch):
    """Drawing would take most of these tests' time."""
    monkeypatch.setattr("nljax.cli.study_report._draw_figure", lambda *_: Figure((1, 1)))


def run_study(directory, text, *options):
    (directory / "study.toml").write_text(text, "utf-8")
    arguments = ["study", str(directory / "study.toml"), "--out", str(directory / "out"), *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_output_matches_the_library_and_is_replaced_only_with_overwrite(tmp_path, paper):
    output = run_study(tmp_path, "\ufeff" + STUDY_TOML).output
    expected = nl.study(*paper, [10**4, 10**6], runs=300, known_gamma=[True, False])
    output_directory = tmp_path / "out"
    xr.testing.assert_identical(xr.load_dataset(output_directory / "convergence.nc"), expected)
    np.testing.assert_allclose(
        pd.read_csv(output_directory / "convergence.csv").mse, expected.mse.values.flat
    )
    assert f"{expected.mse.values.flat[0]:.1e}" in output
    assert (output_directory / "gamma_sweep.png").read_bytes().startswith(b"\x89PNG")

    table = output_directory / "convergence.csv"
    table.write_text("edited")
    (output_directory / "convergence.nc").unlink()
    assert run_study(tmp_path, STUDY_TOML).exit_code == 0
    xr.testing.assert_identical(xr.load_dataset(output_directory / "convergence.nc"), expected)
    for text, cause in [
        ("seed = 1\n" + STUDY_TOML, "differs in seed"),
        (STUDY_TOML.replace("300", "299"), "holds 300 runs; ask for that many"),
        (STUDY_TOML.replace("300", "301"), "convergence.csv differs from what this study wrote"),
    ]:
        rejected = run_study(tmp_path, text)
        assert rejected.exit_code == 1
        assert cause in rejected.output
        assert "--overwrite" in rejected.output
    (output_directory / "gamma_sweep.checkpoint").unlink()
    assert "gamma_sweep.nc exists already" in run_study(tmp_path, STUDY_TOML).output
    assert table.read_text() == "edited"

    (output_directory / "designed.csv").write_text("edited")
    for runs, options in [(200, ["--overwrite"]), (1000, [])]:
        assert run_study(tmp_path, NO_GRID_TOML, "--runs", f"{runs:e}", *options).exit_code == 0
        expected = nl.study(*paper, [10**4, 10**6], runs=runs, known_gamma=[True, False])
        xr.testing.assert_identical(xr.load_dataset(output_directory / "convergence.nc"), expected)
        np.testing.assert_allclose(pd.read_csv(table).mse, expected.mse.values.flat)
    assert not list(output_directory.glob("gamma_sweep*"))
    assert (output_directory / "designed.csv").read_text() == "edited"


MULTI_CASE_TOML = """\
samples = [1e4, 1e6]
runs = 300
estimators = ["logit"]
nests = [0, 1, 0, 1]
measures = ["deviation", "divergence"]
keep = 50

[coverage]
paper = [[0.25, 0.25, 0.25, 0.25], [0.4, 0.2, 0.2, 0.2], [0.15, 0.2, 0.3, 0.35]]
wide = [[0.9, 0, 0.1, 0], [0, 0.5, 0, 0.5], [0, 0, 1, 0.1]]
""" + "".join(f"[attacker.{name}]" + STUDY_TOML.split("[attacker]")[1] for name in ("one", "other"))


def test_multiple_attackers_designs_and_measures(tmp_path, monkeypatch):
    monkeypatch.undo()  # These figures are drawn, like those of the manual's examples.
    output, output_directory = run_study(tmp_path, MULTI_CASE_TOML).output, tmp_path / "out"
    result, table = (
        xr.load_dataset(output_directory / "convergence.nc"),
        pd.read_csv(output_directory / "convergence.csv"),
    )
    assert result.w_runs.dims == ("estimator", "attacker", "design", "samples", "kept", "target")
    assert f"{result.divergence.values.flat[-1]:.3g}" in output
    np.testing.assert_allclose(table.divergence[::3], result.divergence.values.flat)
    np.testing.assert_allclose(table.deviation[::3], result.deviation_w.mean("target").values.flat)
    assert (output_directory / "convergence.estimates.png").exists()
    assert run_study(tmp_path, NO_GRID_TOML, "--overwrite").exit_code == 0
    assert len(list(output_directory.iterdir())) == 4


def test_files_left_by_a_failed_overwrite_are_not_treated_as_current(tmp_path, monkeypatch):
    assert run_study(tmp_path, NO_GRID_TOML).exit_code == 0
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", Mock(side_effect=OSError(28, "No space left")))
        assert "No space" in run_study(tmp_path, "seed = 1\n" + NO_GRID_TOML, "--overwrite").output
    assert "differs from what this study" in run_study(tmp_path, "seed = 1\n" + NO_GRID_TOML).output
    for name in ("convergence.csv", "convergence.png"):
        (tmp_path / "out" / name).unlink()
    assert run_study(tmp_path, "seed = 1\n" + NO_GRID_TOML).exit_code == 0
    assert xr.load_dataset(tmp_path / "out/convergence.nc").seed == 1


def test_stopped_cluster_is_reported(tmp_path, monkeypatch):
    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    monkeypatch.setattr(
        "nljax.montecarlo.runner.create_remote_pool", Mock(side_effect=CancelledError)
    )
    with LocalCluster(**options) as cluster:
        result = run_study(tmp_path, STUDY_TOML, "--scheduler", cluster.scheduler_address)
    assert "Waiting for a worker" in result.output
    assert "Error: Work has stopped on the cluster" in result.output


def test_resumes_after_full_disk_sigint_and_sigkill(tmp_path, paper, small_blocks, monkeypatch):
    text = NO_GRID_TOML.replace("runs = 300", "runs = 9000")
    expected = nl.study(*paper, [10**4, 10**6], runs=9000, known_gamma=[True, False])
    (tmp_path / "study.toml").write_text(text, "utf-8")
    script = Path(__file__).with_name("interrupt_study.py")
    command = [sys.executable, script, "study", "study.toml", "--out", "out"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    full_disk, ctrl_c = process.stdout.splitlines()
    assert re.match("1 Error: .* cannot be written .* What it holds is safe", full_disk)
    assert (ctrl_c.split()[0], process.returncode) == ("130", -signal.SIGKILL)

    spy = Mock(wraps=block.BlockRunner.summarize_point)
    monkeypatch.setattr(block.BlockRunner, "summarize_point", lambda *arguments: spy(*arguments))
    assert run_study(tmp_path, text).exit_code == 0
    assert 0 < spy.call_count < 2 * 18 - 4
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out/convergence.nc"), expected)


def test_error_names_an_invalid_scheduler_address(tmp_path):
    result = run_study(tmp_path, STUDY_TOML, "--scheduler", "not an address:x")
    assert result.exit_code == 1
    assert "No Dask scheduler answers at 'not an address:x'" in result.output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("samples", "sampels", "did you mean 'samples'"),
        ("runs", "Runs", "did you mean 'runs'"),
        ("w = [-2, 3, -1, 1.5]", "", "lacks the key 'w'"),
        ("[attacker]", "[attacker]\nseed = 1", "move it above"),
        ("[attacker]", "[attacker", "not valid TOML"),
        ("[attacker]", "[mle]\nstarts = 2\n[attacker]", "add 'mle' to its estimators"),
        ("[attacker]", "[closed_form]\nsmoothing = -1\n[attacker]", "smoothing must be"),
        ("0.4, 0.2,", "1.4, 0.2,", "between 0 and 1"),
        ("0.4, 0.2,", "0.4,", "different lengths"),
        ("[1.5, 2]", "[-1, 2]", "above 0"),
        ("0.4, 0.2,", "true, 0.2,", "'coverage' in"),
        ("[-2, 3,", "[true, 3,", "true or false among numbers"),
        ("[1, 4]", "[true, 4]", "true or false among numbers"),
        ("0.6", "nan", "must be finite"),
        ("300", '"many"', "real numbers"),
    ],
)
def test_invalid_toml_prints_one_line_and_writes_nothing(tmp_path, old, new, message):
    result = run_study(tmp_path, STUDY_TOML.replace(old, new))
    assert result.exit_code == 1
    assert message in result.output
    assert result.output.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_error_names_a_missing_file(tmp_path):
    result = CliRunner().invoke(app, ["study", "absent.toml", "--out", str(tmp_path)])
    assert result.exit_code == 1
    assert result.output == "Error: absent.toml: No such file or directory.\n"


def test_checkpoints_option_avoids_a_file_system_without_locks(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.lockf", Mock(side_effect=OSError(errno.ENOSYS, "")))
        rejected = run_study(tmp_path, NO_GRID_TOML).output
    assert re.search("file system without locks.* give --checkpoints a directory", rejected)
    for runs in ("300", "400"):
        assert (
            run_study(
                tmp_path, NO_GRID_TOML, "--checkpoints", str(tmp_path), "--runs", runs
            ).exit_code
            == 0
        )
    assert [path.parent for path in tmp_path.rglob("*.checkpoint")] == [tmp_path]


@pytest.mark.parametrize("module", ["jax", "pandas"])
def test_sigint_during_imports_exits_silently(module, tmp_path):
    """SIGINT arrives in a finalizer, where Python would print and ignore KeyboardInterrupt."""
    program = f"""
import signal, sys, _nljax_command

class Interrupter:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda name, args: name == "import" and args[0] == {module!r} and Interrupter())
_nljax_command.main()
"""
    command = [sys.executable, "-c", program, "study", "--out", tmp_path]
    process = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
    assert (process.returncode, process.stderr, process.stdout) == (130, b"", b"")
