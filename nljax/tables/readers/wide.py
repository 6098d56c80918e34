"""Recognise a wide table, which has a column for each target instead of a row."""

import re
from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from typing import Any

from nljax.hints import format_hint
from nljax.tables.readers.header import MissingColumnError, normalize_name, normalize_names


@contextmanager
def explain_wide_table(columns: Mapping[str, Any]) -> Generator[None]:
    """Add a reshaping hint to the error if the header has columns like cost_bus and cost_car."""
    try:
        yield
    except MissingColumnError as error:
        columns_by_stub = defaultdict(list)
        for name in error.header:
            if parts := re.fullmatch(r"(.+)([_. :-])(.+)", name):
                columns_by_stub[parts[1], parts[2]].append(name)
        stubs = {stub: names for stub, names in columns_by_stub.items() if len(names) > 1}
        has_target = normalize_name(columns["target"]) in normalize_names(error.header)
        # One stub needs three suffixes, since travel_cost and travel_time name no targets.
        if has_target or sum(map(len, stubs.values())) < 3:
            raise
        (_, separator), (first, second, *_) = next(iter(stubs.items()))
        call = (
            f"pd.wide_to_long(frame, {[stub for stub, sep in stubs if sep == separator]}, "
            f"i={columns['period']!r}, j={columns['target']!r}, sep={separator!r}, suffix='.+')"
        )
        raise ValueError(
            f"{error} With {first!r} and {second!r} this seems to be a wide table; if so, "
            "reshape it to a row per period and target"
            f"{format_hint(library=f' with {call}', command='')}."
        ) from None
