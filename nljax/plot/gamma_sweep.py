"""Error over a γ grid, beside ρ: the paper claims that γ affects the error only through ρ."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from nljax import checks
from nljax.escaping import escape_controls
from nljax.plot import style
from nljax.plot.series import CASE_DIMS

_HATCH = {"hatch": "////", "facecolor": "none", "edgecolor": "#D55E00", "linewidth": 0}


def gamma_sweep(result: xr.Dataset, axes: Any = None, *, parameter: str = "w") -> Figure:
    """A heat map of one parameter's mean squared error, and the minimum attack probability ρ.

    A grid of one dimension is drawn against the sample sizes, one of two at the largest size.
    Of several estimators the first is drawn, with γ known if the study has that.
    """
    checks.check_choice("parameter", parameter, np.ravel(result.parameter).tolist())
    result = result.squeeze([name for name in CASE_DIMS if result.sizes.get(name) == 1])
    if case_dims := [name for name in CASE_DIMS if name in result.dims]:
        dim = case_dims[0]
        raise ValueError(f"gamma_sweep draws one {dim}; choose it with result.sel({dim}=...).")
    # `xarray.concat` may have broadcast ρ along dimensions that it does not depend on, and an
    # outer join of different grids pads it with NaN, which `max` skips.
    rho = result.rho.max([dim for dim in style.CORE_DIMS if dim in result.rho.dims])
    grid_dims = [str(name) for name in rho.dims]
    if len(grid_dims) not in (1, 2):
        raise ValueError(f"gamma_sweep needs 1 or 2 gamma_grid dimensions, not {len(grid_dims)}.")
    view = style.restore_dimensions(result).sortby(grid_dims)
    view = view.isel(estimator=0, known_gamma=-1).sel(parameter=parameter)
    title = f"{view.estimator.item()}, γ {'known' if view.known_gamma else 'learned'}"
    if len(grid_dims) == 2:
        view = view.isel(samples=-1)
        title += f", {view.samples.item():,} attacks"
    x_dim, y_dim = [*grid_dims, "samples"][:2]
    figure, (error_ax, rho_ax) = style.get_axes(axes, 2)

    label = f"mean squared error of {style.SYMBOLS[parameter]}"
    _draw_heat_map(error_ax, view.mse.transpose(y_dim, x_dim), label, style.COLORMAP)
    error_ax.set_title(escape_controls(title), parse_math=False, fontsize="medium")
    is_flagged = view.failed.transpose(y_dim, x_dim).values > style.FAILURE_THRESHOLD
    if is_flagged.any():
        cells = [Rectangle((x - 0.5, y - 0.5), 1, 1) for y, x in np.argwhere(is_flagged)]
        error_ax.add_collection(PatchCollection(cells, **_HATCH))
        patch = Patch(label=style.FAILED_LABEL, **_HATCH)
        anchor = 0.5, -0.14
        error_ax.legend(handles=[patch], loc="upper center", bbox_to_anchor=anchor, frameon=False)

    rho = rho.sortby(grid_dims)
    if len(grid_dims) == 2:
        _draw_heat_map(rho_ax, rho.transpose(y_dim, x_dim), "ρ", style.COLORMAP + "_r")
    else:
        rho_ax.plot(rho[x_dim], rho, **style.get_series_style(0))
        rho_ax.set_yscale("log" if rho.any() else "linear")
        rho_ax.set(xlabel=style.format_dimension(x_dim), ylabel="ρ")
        rho_ax.grid(color=style.GRID_COLOR)
    rho_ax.set_title("minimum attack probability", fontsize="medium")
    return figure


def _draw_heat_map(ax: Axes, values: xr.DataArray, label: str, colormap: str) -> None:
    """Draw cells of equal size, whatever the spacing of the grid."""
    positive = values.values[values.values > 0]
    norm = LogNorm(positive.min(), positive.max()) if positive.size else LogNorm(0.1, 1)
    image = ax.imshow(values, origin="lower", aspect="auto", norm=norm, cmap=colormap)
    ax.figure.colorbar(image, ax=ax, label=label)
    for axis, dimension in zip((ax.yaxis, ax.xaxis), values.dims, strict=True):
        ticks = np.arange(0, values.sizes[dimension], -(-values.sizes[dimension] // 8))
        axis.set_ticks(ticks, [f"{value:.3g}" for value in values[dimension].values[ticks]])
        axis.set_label_text(style.format_dimension(str(dimension)))
