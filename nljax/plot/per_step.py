"""Regret and reward per step of dynamic games, and regret against a noisy follower."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nljax.dynamic.play import History, compute_report_episodes
from nljax.montecarlo.factors import format_label
from nljax.plot import style

GameResults = xr.Dataset | History | Mapping[Any, History]


def regret(result: GameResults, axes: Any = None, *, bound: xr.DataArray | None = None) -> Figure:
    """Regret divided by tH, for each learner of a `tournament`.

    It also accepts a `History` from `play` or `jax.vmap(play)`, or a mapping from names to those.
    They do not record H, so their curves are per episode.

    `bound` holds a summed regret by `learner` and `episode`, such as Theorem 1's. Its constant is
    unknown, so it is scaled to meet each curve at the first episode, and shows shape only.
    """
    result = _to_dataset(result)
    figure, ax, handles = _plot_per_step(result, "regret", axes)
    ax.set_yscale("log")
    if bound is not None:
        scaled = bound * (result.regret.mean("game") / bound).isel(episode=0, drop=True)
        for index, name in enumerate(result.learner.values):
            curve = _divide_by_steps(scaled.sel(learner=name), result)
            line_style = style.get_series_style(index)
            ax.plot(curve.episode, curve, ":", markevery=[-1], mfc="w", **line_style)
        handles += ax.plot([], [], ":", color="0.4", label="Theorem 1, shape only")
    return _add_legend(figure, ax, handles)


def reward(result: GameResults, axes: Any = None) -> Figure:
    """Reward divided by tH, for each learner of a `tournament`. `result` is as for `regret`."""
    return _add_legend(*_plot_per_step(_to_dataset(result), "reward", axes))


def rationality(result: xr.Dataset, axes: Any = None) -> Figure:
    """Each learner's summed regret, for a `tournament` with a list of levels for `rationality`."""
    if not isinstance(result, xr.Dataset) or "rationality" not in result.dims:
        raise ValueError("This figure needs a tournament with a list for rationality.")
    figure, (ax,) = style.get_axes(axes, 1)
    final = result.isel(episode=-1).sortby("rationality")
    handles = []
    for index, name in enumerate(final.learner.values):
        games, line_style = final.isel(learner=index), style.get_series_style(index)
        mean = games.regret.mean("game")
        _draw_band(ax, final.rationality, games.regret, line_style["color"])
        ax.plot(final.rationality, mean, label=str(name), **line_style)
        handles.append(Line2D([], [], label=str(name), **line_style))
        flagged = mean[(games.ok == 0).mean("game") > style.FAILURE_THRESHOLD]
        ax.plot(flagged.rationality, flagged, linestyle="", markerfacecolor="w", **line_style)
    if not final.ok.all():
        label = f"over {style.FAILURE_THRESHOLD:.0%} of games not ok"
        handles += ax.plot([], [], "o", color="0.4", markerfacecolor="w", label=label)
    levels = final.rationality.values
    if levels[0] > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=np.min(levels[levels > 0], initial=1))
    ax.set(yscale="log", xlabel="the follower's rationality")
    ax.set(ylabel=f"regret summed over {final.episode.item():,} episodes")
    ax.set_title(f"mean of {final.sizes['game']} games", fontsize="medium")
    ax.invert_xaxis()
    ax.grid(color=style.GRID_COLOR)
    return _add_legend(figure, ax, handles)


def _to_dataset(result: GameResults) -> xr.Dataset:
    if isinstance(result, xr.Dataset):
        if "rationality" in result.dims:
            raise ValueError("Choose one rationality, with result.sel(rationality=...).")
        return result.expand_dims([name for name in ("learner", "game") if name not in result.dims])
    named = {"learner": result} if isinstance(result, History) else result
    if not isinstance(named, Mapping) or not all(isinstance(x, History) for x in named.values()):
        raise ValueError("Give a tournament's result, a History, or a mapping from names to those.")
    parts: list[xr.Dataset] = []
    for name, history in named.items():
        episode_count = history.regret.shape[-1]
        episodes = compute_report_episodes(episode_count)
        coords = {"learner": format_label(name), "game": np.arange(history.ok.size)}
        part = xr.Dataset({"ok": ("game", np.ravel(history.ok))}, coords | {"episode": episodes})
        for score in ("regret", "reward"):
            sums = np.reshape(getattr(history, score), (-1, episode_count)).cumsum(1)
            part[score] = ("game", "episode"), sums[:, episodes - 1]
        parts.append(part)
    return xr.concat(parts, "learner", join="outer")


def _divide_by_steps(cumulative: xr.DataArray, result: xr.Dataset) -> xr.DataArray:
    return cumulative / (result.episode * result.attrs.get("horizon", 1))


def _plot_per_step(
    result: xr.Dataset, variable: str, axes: Any
) -> tuple[Figure, Axes, list[Line2D]]:
    figure, (ax,) = style.get_axes(axes, 1)
    handles = []
    for index, name in enumerate(result.learner.values):
        games = _divide_by_steps(result[variable].isel(learner=index), result)
        failed_count = int((result.ok.isel(learner=index) == 0).sum())
        label = f"{name} ({failed_count} games failed)" if failed_count else str(name)
        games = games.dropna("episode", how="all")
        line_style: dict[str, Any] = style.get_series_style(index) | {"label": label}
        _draw_band(ax, games.episode, games, line_style["color"])
        ax.plot(games.episode, games.mean("game"), markevery=(index * 0.03, 0.15), **line_style)
        handles.append(Line2D([], [], **line_style))
    unit, count = "step" if "horizon" in result.attrs else "episode", result.sizes["game"]
    ax.set(xscale="log", xlabel="episodes t", ylabel=f"{variable} per {unit}")
    ax.set_title(f"mean of {count} games" if count > 1 else "one game", fontsize="medium")
    ax.grid(color=style.GRID_COLOR)
    return figure, ax, handles


def _draw_band(ax: Axes, positions: xr.DataArray, scores: xr.DataArray, color: str) -> None:
    low, high = scores.quantile([0.1, 0.9], "game").values
    ax.fill_between(positions, low, high, color=color, alpha=0.14, linewidth=0)


def _add_legend(figure: Figure, ax: Axes, handles: list[Line2D]) -> Figure:
    """`handles` are explicit, since Matplotlib skips labels with a leading underscore."""
    style.add_legend(figure, [ax], [*handles, Patch(color="0.85", label="80% of games")])
    return figure
