"""Read, validate and weight a table's attack counts by period and target."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from nljax.checks import MAX_TOTAL
from nljax.choice.tree import Tree
from nljax.hints import format_option
from nljax.tables.readers import labels
from nljax.tables.readers.header import normalize_name, normalize_names
from nljax.tables.readers.panel import Panel

NOT_AVAILABLE_MESSAGE = "has attacks but is not available"

_TOTAL_NAME = re.compile(r"total|\bsum(me)?\b|^all\b|^overall$|gesamt")

_MIN_MATCHING_SUMS = 6
"""This many nonzero counts that each equal the sum of other counts are no coincidence."""


def read_attack_counts(
    panel: Panel, columns: dict[str, Any], available: Bool[np.ndarray, " rows"], has_coverage: bool
) -> Float[np.ndarray, "K N"]:
    column, numbers = columns["attacks"], panel.table.numbers
    counts = numbers[column] if column in numbers else _find_chosen_rows(panel, column)
    panel.reject_rows(~available & (counts > 0), NOT_AVAILABLE_MESSAGE)
    if column not in numbers:
        return panel.to_grid(counts.astype(float))
    counts = panel.get_column(column, available)
    panel.reject_rows(counts < 0, f"has a negative number in column {column!r}; correct it")
    has_flags = columns["available"] in numbers
    if has_coverage and not has_flags and counts.all() and (missing := panel.find_missing_row()):
        raise ValueError(
            f"This log seems to list only the rows with attacks: no count is 0, and {missing} has "
            "no row. Add those rows with their coverage and 0 attacks or, if such targets were "
            "closed, add a column 'available' of 1s."
        )
    grid = panel.to_grid(counts)
    max_counts = grid.max(1)
    is_period_max = counts == max_counts[panel.period]
    with np.errstate(over="ignore"):
        is_too_large = grid.sum(1) > MAX_TOTAL
    problem = f"takes its period over the limit of 10¹² attacks; check the units of {column!r}"
    panel.reject_rows(is_too_large[panel.period] & is_period_max, problem)
    if np.count_nonzero(max_counts) > 1 and is_period_max[available].all():
        raise ValueError(
            f"Column {column!r} is the same for all targets of each period, so no period tells its "
            "targets apart. Give 1 to the chosen target and 0 to the others or, if the column "
            f"names the chosen target, list it in {format_option('categorical')}."
        )
    return grid


def _find_chosen_rows(panel: Panel, column: str) -> Bool[np.ndarray, " rows"]:
    """`column` names each period's chosen target, in all of the period's rows or in some."""
    target_keys = set(normalize_names(panel.targets))  # A target may be called "none".
    choices = labels.drop_missing(panel.table.labels[column], set(labels.MISSING) - target_keys)
    is_unknown = [key not in target_keys for key in normalize_names(choices.categories)]
    if (is_invalid := np.array([*is_unknown, False])[choices.codes]).any():
        name = choices[int(is_invalid.argmax())]
        problem = f"has {name!r} in column {column!r}, which is not a target; correct it"
        panel.reject_rows(is_invalid, problem)
    target = labels.encode_labels(choices, "target", panel.targets)
    is_chosen = panel.collect_by_period(target, column, target >= 0)[panel.period] == panel.target
    problem = f"is in a period with no row for the target that {column!r} names; add it"
    panel.reject_rows(np.bincount(panel.period, is_chosen)[panel.period] == 0, problem)
    return is_chosen


def reject_total_rows(panel: Panel, counts: Float[np.ndarray, "K N"], tree: Tree) -> None:
    """A spreadsheet's totals, over all targets, a nest or all periods, count attacks twice."""
    nest, nest_keys = np.array(tree.index), set(normalize_names(tree.labels))
    # A singleton nest takes its target's name, with "(alone)" if another nest has that name.
    candidates = [
        target
        for target, key in enumerate(normalize_names(panel.targets))
        if _TOTAL_NAME.search(key) or f"{key} (alone)" in nest_keys
    ]
    nests = np.split(nest.argsort(), np.bincount(nest).cumsum()[:-1])
    subsets = [np.arange(tree.targets), *(members for members in nests if len(members) > 1)]
    subsets += [np.union1d(subset, target) for subset in subsets for target in candidates]
    _reject_sum_column("target", counts, subsets, panel.targets.__getitem__)
    _reject_sum_column("period", counts.T, [np.arange(len(counts))], panel.periods.get_name)


def _reject_sum_column(
    kind: str, counts: Float[np.ndarray, "m n"], subsets: list[Any], get_name: Callable[[int], str]
) -> None:
    """Raise if a column of `counts` is the sum of the other columns in one of the `subsets`."""
    sums = counts.sum(0)
    if re.search(r"\b(sub)?totals?\b", normalize_name(name := get_name(int(sums.argmax())))):
        raise ValueError(
            f"The rows of {kind} {name!r}, which has the most attacks, seem to be totals; delete "
            f"them, or rename that {kind}."
        )
    for subset in subsets:
        total, term_count = sums[subset].sum(), np.count_nonzero(sums[subset])
        for index in subset[(sums[subset] > 0) & (abs(2 * sums[subset] - total) <= 1e-9 * total)]:
            column, name = counts[:, index], get_name(int(index))
            is_significant = np.count_nonzero(column) >= _MIN_MATCHING_SUMS and term_count > 2
            is_sum = np.allclose(2 * column, counts[:, subset].sum(1), 1e-9)
            if is_sum and (is_significant or _TOTAL_NAME.search(normalize_name(name))):
                scope = "in every period" if kind == "target" else "at every target"
                raise ValueError(
                    f"The attacks of {kind} {name!r} are the sum of others' {scope}, so its rows "
                    "seem to be totals; delete them."
                )


def apply_weights(
    panel: Panel, counts: Float[np.ndarray, "K N"], column: str
) -> Float[np.ndarray, "K N"]:
    """Multiply each period's counts by its weight, scaled so that the mean per attack is 1."""
    weights = panel.table.numbers[column]
    has_value = ~np.isnan(weights)
    problem = f"needs a number, 0 or more, in column {column!r}"
    period_has_value = np.bincount(panel.period, has_value)[panel.period] > 0
    panel.reject_rows(~period_has_value | (weights < 0) | (weights == np.inf), problem)
    weights, attacks = panel.collect_by_period(weights, column, has_value), counts.sum(1)
    if not weights @ attacks > 0:
        raise ValueError(f"Column {column!r} gives every attack the weight 0; correct it.")
    weights /= weights.max()
    return counts * weights[:, None] * (attacks[weights > 0].sum() / (weights @ attacks))
