import xarray as xr
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app, dynamic_experiments


def test_writes_four_experiments(tmp_path, monkeypatch):
    # Every shape compiles for seconds, so all experiments get the same one.
    monkeypatch.setattr(dynamic_experiments, "_FEATURES", (4,))
    monkeypatch.setattr(dynamic_experiments, "_LAYERS", ((2,),))
    monkeypatch.setattr(dynamic_experiments, "_QUANTAL_LEARNERS", {"random": nl.dynamic.Random()})
    monkeypatch.setattr(dynamic_experiments, "_RATIONALITIES", (10, 1))
    learners = {name: dynamic_experiments._LEARNERS[name] for name in ("Optimistic", "random")}
    monkeypatch.setattr(dynamic_experiments, "_LEARNERS", learners)
    arguments = ["dynamic", "--out", str(tmp_path), "--games", "2"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert len(list(tmp_path.iterdir())) == 12
    regret = xr.load_dataset(tmp_path / "learners.nc").regret.sel(episode=10_000).mean("game")
    ranking = regret.sortby(regret).learner.values.tolist()
    assert ranking == ["optimal", "Optimistic", "random"]
    assert "exists already" in CliRunner().invoke(app, arguments).output
