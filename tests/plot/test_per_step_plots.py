import numpy as np
import pytest
import xarray as xr

import nljax as nl


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("plot", [nl.plot.regret, nl.plot.reward, nl.plot.rationality])
def test_legend_shows_every_learner_name_literally(plot):
    names = ["_child0", "_nolegend_", "", "$^$", "twice", "twice", "\x1b[2J"]
    ones = xr.DataArray(
        np.ones((len(names), 2, 2, 2)),
        {"learner": names, "rationality": [1.0, 10.0], "game": [0, 1], "episode": [1, 2]},
    )
    scores = xr.Dataset({"regret": ones, "reward": ones, "ok": ones.any("episode")})
    figure = plot(scores if plot is nl.plot.rationality else scores.isel(rationality=0))
    figure.draw_without_rendering()
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == [*names[:-1], r"\x1b[2J", "80% of games"]
