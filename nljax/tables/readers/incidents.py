"""Count a list of dated incidents into the periods of a table of patrols."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from nljax.tables.readers import cells, period_assignment
from nljax.tables.readers.dates import (
    ISO_DATE_HINT,
    Timestamps,
    make_order_error,
    parse_valid_orders,
)
from nljax.tables.readers.header import normalize_names
from nljax.tables.readers.labels import encode_labels
from nljax.tables.readers.panel import Panel

_COUNT_NAMES = {"count", "counts", "n", "number of incidents", "incidents"}

_ERROR_MESSAGES = {
    period_assignment.OUTSIDE: (
        "outside all periods; correct or delete it, or add its period to the patrols' table"
    ),
    period_assignment.TOO_COARSE: (
        "which is too coarse to identify one period; give its day, and if periods change within a "
        "day also its time, like 08:30, in column 'date' or 'time'"
    ),
    period_assignment.UNKNOWN_ZONE: (
        "whose period depends on the time zone, because one table has times in UTC and the other "
        "has no UTC offset; write both with offsets, like 2026-01-31 08:30-05:00, or both in local "
        "time"
    ),
    period_assignment.REPEATED_HOUR: (
        "which occurs twice as daylight-saving time ends; add its UTC offset, like 01:30-05:00"
    ),
}


def count_incidents(
    incidents: Any, panel: Panel, columns: dict[str, Any]
) -> Float[np.ndarray, "K N"]:
    """A row counts as one incident, unless the table has the column `columns["attacks"]`."""
    target, attacks, decimal = columns["target"], columns["attacks"], columns["decimal"]
    options = {"optional": [attacks, "time"], "decimal": decimal, "fallbacks": {target: "target"}}
    table = cells.read_columns(incidents, ["date", "time", target], [attacks], **options)
    if attacks not in table.numbers and (
        count_columns := _COUNT_NAMES.intersection(table.unused_columns)
    ):
        raise ValueError(
            f"The incidents have a column {min(count_columns)!r}; call it {attacks!r} if it counts "
            "each row's incidents, and otherwise delete it."
        )
    row_counts = table.numbers.get(attacks, np.ones(len(table.rows)))
    if not (is_count := np.isfinite(row_counts) & (row_counts >= 0)).all():
        row = table.get_row_name(is_count.argmin())
        raise ValueError(f"Row {row} of the incidents needs a number, 0 or more, for {attacks!r}.")
    labels = table.labels[target]
    is_listed = np.isin(normalize_names(labels.categories), normalize_names(panel.targets))
    if not (is_known := is_listed[table.get_codes(target)]).all():
        row = is_known.argmin()
        raise ValueError(
            f"Row {table.get_row_name(row)} of the incidents is at {labels[row]!r}, which the "
            "patrols' table never lists; correct its spelling, or list it there with coverage 0."
        )
    counts, targets = np.zeros(panel.shape), encode_labels(labels, "target", panel.targets)
    np.add.at(counts, (_find_periods(table, _parse_period_starts(panel)), targets), row_counts)
    return counts


def _find_periods(table: cells.Table, periods: Timestamps) -> Int[np.ndarray, " rows"]:
    """Return each incident's period index. Each distinct pair of date and time is parsed once."""
    date_codes, dates = table.get_codes("date"), table.labels["date"].categories
    times = table.labels.get("time", pd.Categorical.from_codes(np.full(len(date_codes), -1), []))
    pair_codes = date_codes.astype(np.int64) * (len(times.categories) + 1) + times.codes
    _, first_rows, pair_of_row = np.unique(pair_codes, return_index=True, return_inverse=True)
    time_texts = np.array([*map(str, times.categories), ""], object)[times.codes]

    def describe_row(row: Any) -> str:
        return f"Row {table.get_row_name(row)} of the incidents"

    def assign_rows(parsed: Timestamps) -> Int[np.ndarray, " rows"]:
        pair_dates = Timestamps(*(field[date_codes[first_rows]] for field in parsed))
        timestamps = period_assignment.resolve_dates(pair_dates, time_texts[first_rows].tolist())
        return period_assignment.assign_periods(timestamps, periods)[pair_of_row]

    orders = parse_valid_orders(dates, lambda code: describe_row(np.argmax(date_codes == code)))
    indices, *alternatives = map(assign_rows, orders)
    if alternatives and (is_ambiguous := indices != alternatives[0]).any():
        row = is_ambiguous.argmax()
        raise make_order_error(describe_row(row), dates[date_codes[row]])
    if (indices < 0).any():
        row = np.argmax(indices < 0)
        text = f"{dates[date_codes[row]]} {time_texts[row]}".strip()
        raise ValueError(f"{describe_row(row)} is dated {text}, {_ERROR_MESSAGES[indices[row]]}.")
    return indices


def _parse_period_starts(panel: Panel) -> Timestamps:
    def describe_row(period: Any) -> str:
        return f"Row {panel.table.get_row_name(np.argmax(panel.period == period))} of the patrols"

    names = panel.periods.names
    periods, *alternatives = parse_valid_orders(names, describe_row)
    if alternatives and (is_ambiguous := periods.start != alternatives[0].start).any():
        raise make_order_error(describe_row(is_ambiguous.argmax()), names[is_ambiguous.argmax()])
    is_naive = np.isnat(periods.utc_offset)
    if is_naive.any() and not is_naive.all():
        raise ValueError(
            f"{describe_row(is_naive.argmax())} has the period {names[is_naive.argmax()]}, with no "
            "UTC offset; give an offset for all periods or for none."
        )
    instants = periods.start if is_naive.all() else periods.start - periods.utc_offset
    if (is_duplicate := pd.Index(instants).duplicated()).any():
        row = describe_row(is_duplicate.argmax())
        raise ValueError(f"{row} spells its period in a second way; {ISO_DATE_HINT}.")
    return periods
