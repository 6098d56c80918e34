"""Format one run's estimates as a text table."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from nljax.choice.model import is_nested_logit
from nljax.choice.tree_logit import TreeLogit
from nljax.escaping import escape_controls


def format_estimates(model: Any, stderr: Any, low: Any, high: Any, on_bound: Any) -> str:
    """A row for each entry of each parameter."""
    names = _list_entry_names(model)
    rows = np.transpose([_flatten_entries(column) for column in (model, stderr, low, high)])
    bound_flags = np.pad(np.asarray(on_bound), (len(names) - len(on_bound), 0))
    width = max(map(len, names))
    lines = [f"{'':{width}}{'estimate':>12}{'stderr':>12}{'95% from':>12}{'to':>12}"]
    for name, row, is_on_bound in zip(names, rows, bound_flags, strict=True):
        estimate, error, *_ = row
        cells = "".join(f"{x:12.5g}" for x in row) if error else f"{estimate:12.5g}{'fixed':>12}"
        lines.append(f"{name:{width}}{cells}{'  on a bound' * int(is_on_bound)}")
    return "\n".join(lines)


def _flatten_entries(tree: Any) -> np.ndarray:
    parameters = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    return np.concatenate([np.ravel(x) for x in parameters])


def _list_entry_names(model: Any) -> list[str]:
    if is_nested_logit(model) or type(model) is TreeLogit:
        names = [f"{p}[{t}]" for p in "wc" for t in range(model.nests.targets)]
        return names + [escape_controls(f"gamma[{label}]") for label in model.nests.labels]
    return [
        jax.tree_util.keystr(path).lstrip(".") + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(eqx.filter(model, eqx.is_inexact_array))
        for index in np.ndindex(leaf.shape)
    ]
