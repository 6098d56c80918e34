"""Index a long table by period and target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from nljax.tables.readers.cells import Table
from nljax.tables.readers.columns import as_list, is_coverage
from nljax.tables.readers.labels import encode_labels, sort_distinct
from nljax.tables.readers.row_groups import RowGroups

_MAX_CELLS = 10**8

RowMask = Bool[np.ndarray, " rows"]


@dataclass(frozen=True)
class Panel:
    table: Table
    targets: Sequence[str]
    periods: RowGroups
    target: Int[np.ndarray, " rows"]
    has_implicit_rows: bool = False
    """Whether a missing row means a target with coverage 0, and not an unavailable one."""

    @classmethod
    def from_table(
        cls, table: Table, period: Any, target: str, targets: Sequence[str] | None = None
    ) -> "Panel":
        """`period` names one column or several. If it is None, all rows are one period."""
        table.get_codes(target)  # Rejects an empty cell.
        targets = targets or sort_distinct(table.labels[target].categories)
        periods = RowGroups.from_columns(table, as_list(period))
        if len(periods.names) * len(targets) * max(len(table.numbers), 1) > _MAX_CELLS:
            raise ValueError(
                f"{len(periods.names):,} periods × {len(targets):,} targets × {len(table.numbers)} "
                f"columns is more than the {_MAX_CELLS:,} numbers that a fit holds; use fewer."
            )
        panel = cls(table, targets, periods, encode_labels(table.labels[target], "target", targets))
        rows = np.arange(len(table.rows), dtype=np.int32)
        last_rows = panel.to_grid(rows).ravel()[panel.flat_index]
        if (is_duplicate := last_rows != rows).any():
            first, last = is_duplicate.argmax(), last_rows[is_duplicate.argmax()]
            pairs = [table.labels[name][[first, last]] for name in as_list(period)]
            aliases = "".join(f", whose {b!r} is read as {a!r}" for a, b in pairs if a != b)
            hint = "keep one, or rename a period" if aliases else "keep one"
            problem = f"comes again in row {table.get_row_name(last)}{aliases}; {hint}"
            panel.reject_rows(is_duplicate, problem)
        periods.reject_equal_numbers(panel.target)
        return panel

    @property
    def period(self) -> Int[np.ndarray, " rows"]:
        return self.periods.codes

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.periods.names), len(self.targets)

    @cached_property
    def flat_index(self) -> Int[np.ndarray, " rows"]:
        return self.period.astype(int) * len(self.targets) + self.target

    def describe_row(self, row: int) -> str:
        period, target = self.periods.get_name(self.period[row]), self.targets[self.target[row]]
        prefix = f"period {period!r}, " if period else ""
        return f"Row {self.table.get_row_name(row)} ({prefix}target {target!r})"

    def to_grid(self, values: np.ndarray) -> np.ndarray:
        """Scatter one value per row into shape (K, N), with 0 where the table has no row."""
        grid = np.zeros(self.shape, values.dtype)
        grid.ravel()[self.flat_index] = values
        return grid

    def reject_rows(self, is_invalid: RowMask, problem: str) -> None:
        if is_invalid.any():
            raise ValueError(f"{self.describe_row(int(is_invalid.argmax()))} {problem}.")

    def get_column(self, name: str, required: RowMask | bool = True) -> Float[np.ndarray, " rows"]:
        """The `required` rows must be finite, and the others become 0."""
        values, (source, equals_sign, _) = self.table.numbers[name], name.partition("=")
        is_indicator = equals_sign and source in self.table.labels
        missing = f"level in column {source!r}" if is_indicator else f"number in column {name!r}"
        self.reject_rows(~np.isfinite(values) & required, f"has no {missing}; fill it in")
        return values if np.all(required) else np.where(required, values, 0)

    def collect_by_period(self, values: np.ndarray, column: Any, mask: Any = True) -> np.ndarray:
        """Return the value that each period's rows in `mask` must share, or −1 if it has none."""
        mask, shared = np.broadcast_to(mask, len(values)), np.full(self.shape[0], -1, values.dtype)
        shared[self.period[mask][::-1]] = values[mask][::-1]
        problem = f"differs in {column!r} from its period's other rows; give a period one value"
        self.reject_rows(mask & (shared[self.period] != values), problem)
        return shared

    def read_available_rows(self, column: str) -> RowMask:
        if column not in self.table.numbers:
            return np.ones(len(self.target), bool)
        flags = self.get_column(column)
        self.reject_rows((flags != 0) & (flags != 1), f"must have 1 or 0 in column {column!r}")
        return flags == 1

    def get_available_grid(self, available: RowMask) -> Bool[np.ndarray, "K N"]:
        return ~self.to_grid(~available) if self.has_implicit_rows else self.to_grid(available)

    def get_fittable_grid(
        self, available: RowMask, target_indices: Any = slice(None)
    ) -> Bool[np.ndarray, "K n"]:
        """A period with no available target gets the first, to avoid a division by 0."""
        grid = self.get_available_grid(available)[:, target_indices]
        grid[:, 0] |= ~grid.any(1)
        return grid

    def find_missing_row(self) -> str | None:
        """Describe the first period and target that have no row."""
        if len(self.target) == np.prod(self.shape):
            return None
        period, target = np.argwhere(~self.to_grid(np.ones(len(self.target), bool)))[0].tolist()
        return f"target {self.targets[target]!r} in period {self.periods.get_name(period)!r}"

    def get_feature_grid(self, name: str, required: RowMask) -> Float[np.ndarray, "K N"]:
        if (
            self.has_implicit_rows
            and not is_coverage(name)
            and (missing := self.find_missing_row())
        ):
            raise ValueError(f"There is no row for {missing}, so its {name!r} is unknown; add one.")
        return self.to_grid(self.get_column(name, required))

    def compute_differences(
        self, name: str, available: RowMask, counts: Float[np.ndarray, "K N"]
    ) -> Float[np.ndarray, "K N"]:
        """Subtract a shared feature's value at each period's most attacked target.

        The likelihood is unchanged, and a huge value at an unchosen target then costs no precision.
        """
        values, mask = self.get_feature_grid(name, available), self.get_available_grid(available)
        scale, reference = np.abs(values).max(), (mask * (1 + counts)).argmax(1, keepdims=True)
        values -= mask * np.take_along_axis(values, reference, 1)
        if np.abs(values).max() <= 1e-14 * scale:
            raise ValueError(
                f"Feature {name!r} never varies between the targets of a period, so it cannot "
                "explain a choice; drop it, or give it a coefficient at some targets only."
            )
        return values
