import functools
import sqlite3
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import nljax as nl
from nljax.montecarlo.checkpoint import open_checkpoint
from nljax.studies.experiment import Experiment
from nljax.studies.identity import build_identity


def open_study_checkpoint(path, **arguments):
    experiment = Experiment.from_arguments(**arguments)
    return open_checkpoint(path, experiment.job, build_identity(experiment))


@functools.wraps(nl.closed_form)
def fit_smoothed(*arguments):
    return nl.closed_form(*arguments, smoothing=50.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nl.NestedLogit([-2, 3, -1, 1], [0] * 4, 2, [0, 0, 1, 1])}, "differs in model"),
        ({"coverage": np.random.default_rng(0).random((3, 4))}, "differs in coverage"),
        ({"samples": [100, 200]}, "differs in samples"),
        ({"share": [0.5, 0.25, 0.25]}, "differs in share"),
        ({"estimators": {"closed_form": fit_smoothed}}, "differs in estimators"),
        ({"nests": [0, 1, 0, 1]}, "differs in nests"),
        ({"measures": ["divergence"]}, "differs in measures"),
        ({"keep": 5}, "differs in keep"),
        ({"seed": 1}, "differs in seed"),
        ({"known_gamma": True}, "differs in known_gamma"),
        ({"gamma_grid": [2]}, "differs in gamma_grid"),
        ({"reward": 1, "penalty": 0}, "differs in reward"),
        (
            {"estimators": {"closed_form": functools.partial(nl.closed_form, smoothing=0.5)}},
            "differs in estimators",
        ),
    ],
)
def test_checkpoint_of_another_study_is_rejected_and_unmodified(paper, tmp_path, change, message):
    path, arguments = (
        tmp_path / "checkpoint",
        {"model": paper[0], "coverage": paper[1], "samples": 100},
    )
    with open_study_checkpoint(path, **arguments):
        pass
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        nl.study(**arguments | change, checkpoint=path)
    assert path.read_bytes() == before


def test_estimator_that_changes_only_in_rare_runs_is_retraced(paper, tmp_path):
    def fit_with_rare_error(counts, coverage, nests):
        is_rare = counts[:, 0, :1] % 97 == 0
        return nl.Fit(paper[0].w + jnp.where(is_rare, offset, 0), paper[0].c, paper[0].gamma, nests)

    study = functools.partial(
        nl.study, *paper, 10**6, runs=1000, estimators={"": fit_with_rare_error}
    )
    offset = 1.0
    first = study(checkpoint=tmp_path / "checkpoint")
    assert first.mse[0, 0, 0] > 0 == first.run_error.max()
    assert study(runs=1001, checkpoint=tmp_path / "checkpoint").runs == 1001
    offset = 2.0
    assert study().mse[0, 0, 0] == pytest.approx(4 * first.mse[0, 0, 0].item())
    with pytest.raises(ValueError, match="a function that computes something else"):
        study(runs=2000, checkpoint=tmp_path / "checkpoint")


def test_summary_over_the_sqlite_blob_limit_is_stored_in_parts(tmp_path, monkeypatch):
    def connect_with_limit(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 4000)
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)
    simulate = functools.partial(nl.simulate, lambda key: {"x": jax.random.normal(key)}, keep=4000)
    with pytest.raises(OSError, match="What it holds is safe"):
        simulate(runs=2000, checkpoint=tmp_path / "checkpoint")
    monkeypatch.setattr("nljax.montecarlo.checkpoint.PART_BYTES", 3000)
    for runs in (2000, 2000, 4000, 4000):
        resumed = simulate(runs=runs, checkpoint=tmp_path / "checkpoint")
        xr.testing.assert_identical(resumed, simulate(runs=runs))


def test_foreign_newer_and_locked_files_are_rejected(paper, tmp_path):
    path = tmp_path / "checkpoint"

    def assert_rejected(error, message, statement=None):
        if statement:
            with closing(sqlite3.connect(path)) as database:
                database.execute(statement)
        with pytest.raises(error, match=message):
            nl.study(*paper, 100, checkpoint=path)

    with open_study_checkpoint(path, model=paper[0], coverage=paper[1], samples=100):
        assert_rejected(OSError, "in use by another study")
    assert_rejected(ValueError, "format 5; upgrade nljax", "PRAGMA user_version = 5")
    assert_rejected(ValueError, "another program's database", "PRAGMA application_id = 0")
    path.write_text("my notes")
    assert_rejected(ValueError, "not a valid nljax checkpoint")
    assert path.read_text() == "my notes"
