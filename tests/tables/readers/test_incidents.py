"""Every export of the same incidents gives the same counts, or an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nljax as nl
from nljax.tables.readers import cells
from nljax.tables.readers.incidents import count_incidents
from nljax.tables.readers.panel import Panel

ZONE = "America/Los_Angeles"
COLUMNS = {"target": "target", "attacks": "attacks", "decimal": None}
SHIFTS = ["2026-06-01 00:00", "2026-06-01 08:00", "2026-06-01 16:00"]
WEEKS = ["2026-06-01", "2026-06-08", "2026-06-15"]


def generate_log(start="2026-06-01", frequency="8h"):
    """Return 60 naive period starts, 300 incident times, and the true count in each period."""
    rng, edges = np.random.default_rng(1), pd.date_range(start, periods=61, freq=frequency)
    indices = rng.integers(60, size=300)
    # These fractions avoid 01:00 to 03:00, which daylight-saving changes skip or repeat.
    fractions = rng.choice([0, 0.05, 0.5, 0.9, 0.9999], 300)
    times = (edges[indices] + fractions * (edges[1] - edges[0])).floor("s")
    return pd.Series(edges[:-1]), pd.Series(times), np.bincount(indices, minlength=60).tolist()


def count_by_period(starts, incident_columns, exporter=lambda frame, name: frame):
    patrols = exporter(pd.DataFrame({"period": starts, "target": "a"}), "patrols")
    incidents = exporter(pd.DataFrame({**incident_columns, "target": "a"}), "incidents")
    table = cells.read_columns(patrols, ["period", "target"], [])
    panel = Panel.from_table(table, "period", "target")
    return count_incidents(incidents, panel, COLUMNS)[:, 0].tolist()


@pytest.fixture(params=["pandas", "arrow_dtypes", "polars", "csv", "parquet"])
def exporter(request, tmp_path):
    def export_frame(frame, name):
        if request.param in ("csv", "parquet"):
            path = tmp_path / f"{name}.{request.param}"
            getattr(frame, f"to_{request.param}")(path, index=False)
            return path
        if request.param == "arrow_dtypes":
            return frame.convert_dtypes(dtype_backend="pyarrow")
        return pl.from_pandas(frame) if request.param == "polars" else frame

    return export_frame


@pytest.mark.parametrize(
    ("start", "zone"),
    [("2026-03-01", ZONE), ("2026-10-25", ZONE), ("2026-10-20", "Europe/London")],
)
def test_time_zones_preserve_counts_across_a_daylight_saving_change(start, zone, exporter):
    starts, times, expected = generate_log(start)
    local_starts, local_times = starts.dt.tz_localize(zone), times.dt.tz_localize(zone)
    for periods, dates in [
        (local_starts, local_times),
        (local_starts, local_times.dt.tz_convert("UTC")),
        (local_starts.dt.tz_convert("UTC"), local_times.dt.tz_convert("Asia/Kolkata")),
        (local_starts, times),
        (starts, local_times),
    ]:
        assert count_by_period(periods, {"date": dates}, exporter) == expected


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%dT%H:%M:%S%z",
        "%Y-%m-%d %H:%M:%S.1234567",
        "%Y-%m-%d %H:%M:%S.9999999 %z",
        "%d/%m/%Y %H:%M:%S.1234567",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M %z",
        "%Y/%m/%d %I:%M:%S %p",
        "%Y%m%dT%H%M%S",
        "%a %b %d %Y %H:%M:%S GMT%z",
    ],
)
def test_timestamp_format_preserves_counts(date_format):
    starts, times, expected = generate_log()
    dates = times.dt.tz_localize(ZONE).dt.strftime(date_format)
    assert count_by_period(starts.dt.tz_localize(ZONE), {"date": dates}) == expected


def test_time_column_is_combined_with_the_date(exporter):
    starts, times, expected = generate_log()
    for columns in [
        {"date": times.dt.date, "time": times.dt.time},
        {"date": times.dt.normalize(), "Time": times.dt.strftime("%I:%M %p")},
        {"date": times.dt.strftime("%d/%m/%Y"), "time": times.dt.strftime("%H%M")},
        {"date": times, "time": 12},
    ]:
        assert count_by_period(starts, columns, exporter) == expected


def test_workbook_datetimes_include_midnight(tmp_path):
    def export_workbook(frame, name):
        frame.to_excel(tmp_path / f"{name}.xlsx", index=False)
        return tmp_path / f"{name}.xlsx"

    starts, times, expected = generate_log()
    for columns in [{"date": times}, {"date": times.dt.date, "time": times.dt.time}]:
        assert count_by_period(starts, columns, export_workbook) == expected


def test_invalid_time_is_ignored_if_the_date_identifies_the_period():
    columns = {"date": ["2026-06-07", "2026-06-08", "2026-06-09"], "time": ["late", None, "95.5"]}
    assert count_by_period(WEEKS, columns) == [1, 2, 0]


def test_dates_stored_as_midnight_are_calendar_days():
    starts, times, expected = generate_log("2026-01-05", "7D")
    for periods, dates in [
        (starts, times.dt.strftime("%Y-%m-%dT00:00:00Z")),
        (starts.dt.tz_localize("UTC"), times),
        (starts.dt.tz_localize(ZONE), times.dt.normalize().dt.tz_localize(ZONE)),
    ]:
        assert count_by_period(periods, {"date": dates}) == expected


def test_coarse_dates_within_one_period_are_accepted():
    assert count_by_period(["2026Q1", "2026Q2"], {"date": ["2026-03", "June 2026"]}) == [1, 1]
    assert count_by_period(WEEKS, {"date": ["2026-06-08/2026-06-14"]}) == [0, 1, 0]
    assert count_by_period(WEEKS, {"date": ["2026-06-10T12:00Z"]}) == [0, 1, 0]


def test_repeated_hour_needs_an_offset():
    starts = pd.date_range("2026-11-01", periods=6, freq="h", tz=ZONE)
    dates = ["2026-11-01 01:30-07:00", "2026-11-01 01:30-08:00", "2026-11-01 02:30"]
    assert count_by_period(starts, {"date": dates}) == [0, 1, 1, 1, 0, 0]
    with pytest.raises(ValueError, match="01:30, which occurs twice"):
        count_by_period(starts, {"date": ["2026-11-01 01:30"]})


def test_last_period_includes_the_extra_hour():
    starts = pd.date_range("2026-10-19", periods=2, freq="7D", tz=ZONE)
    assert count_by_period(starts, {"date": ["2026-11-01 23:30-08:00"]}) == [0, 1]
    with pytest.raises(ValueError, match="outside all periods"):
        count_by_period(starts, {"date": ["2026-11-02 00:30-08:00"]})


def test_typed_dates_are_too_coarse_for_shifts(exporter):
    starts, times, _ = generate_log()
    for dates in (times.dt.date, times.dt.normalize()):
        with pytest.raises(ValueError, match="too coarse"):
            count_by_period(starts, {"date": dates}, exporter)


@pytest.mark.parametrize(
    ("starts", "columns", "message"),
    [
        (WEEKS, {"date": ["2026-06-02", "2026-06"]}, "Row 1 .* 2026-06, which is too coarse"),
        (WEEKS, {"date": ["2026-06"], "time": ["08:00"]}, "too coarse"),
        (WEEKS, {"date": ["2026"]}, "too coarse"),
        (WEEKS, {"date": ["2026-06-03/2026-06-09"]}, "too coarse"),
        (WEEKS, {"date": pd.date_range("2026-06", periods=3, freq="MS")}, "Row 0 .* too coarse"),
        (SHIFTS, {"date": ["2026-06-01 09:00", "2026-06-01"]}, "Row 1 .* too coarse"),
        (SHIFTS, {"date": ["2026-06-01"] * 2, "time": ["09:00", None]}, "Row 1 .* too coarse"),
        (SHIFTS, {"date": ["2026-06-01"], "time": ["late"]}, "2026-06-01 late, .* too coarse"),
        (SHIFTS, {"date": ["2026-06-01T09:00Z"]}, "depends on the time zone"),
        ([f"{start}Z" for start in SHIFTS], {"date": SHIFTS}, "depends on the time zone"),
        ([f"{SHIFTS[0]}Z", SHIFTS[1]], {"date": SHIFTS}, "Row 1 of the patrols .* no UTC offset"),
        (SHIFTS, {"date": ["2026-06-01 09:00 PDT"]}, "where a date is needed"),
        (SHIFTS, {"date": ["09:00"]}, "where a date is needed"),
        (SHIFTS, {"date": ["now"]}, "where a date is needed"),
        (WEEKS, {"date": ["13/06/2026", "06/14/2026"]}, "where a date is needed"),
    ],
)
def test_ambiguous_timestamps_are_rejected(starts, columns, message):
    with pytest.raises(ValueError, match=message):
        count_by_period(starts, columns)


@pytest.mark.parametrize("start", ["2026-01-05", "2026-03-20", "2026-06-01"])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "Africa/Lagos"])
def test_utc_mixed_with_local_offsets_needs_periods_with_offsets(start, zone):
    starts, times, expected = generate_log(start)
    local = times.dt.tz_localize(zone)
    utc_texts = local.dt.tz_convert("UTC").dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    dates = utc_texts.where(times.index % 2 == 0, local.astype(str))
    assert count_by_period(starts.dt.tz_localize(zone), {"date": dates}) == expected
    with pytest.raises(ValueError, match="depends on the time zone"):
        count_by_period(starts, {"date": dates})


def test_utc_export_gives_the_same_fit():
    starts, times, _ = generate_log()
    rng = np.random.default_rng(0)
    patrols = pd.DataFrame({"period": starts}).merge(pd.Series([*"ab"], name="target"), "cross")
    patrols["coverage"] = rng.uniform(size=len(patrols))
    incidents = pd.DataFrame({"date": times, "target": rng.choice([*"ab"], len(times))})
    options = {"method": "mle", "shared": ["coverage"], "constants": False}
    expected = nl.fit(patrols, incidents=incidents, **options)
    patrols["period"] = patrols.period.dt.tz_localize(ZONE)
    incidents["date"] = times.dt.tz_localize(ZONE).dt.tz_convert("UTC")
    actual = nl.fit(patrols, incidents=incidents, **options)
    pd.testing.assert_frame_equal(actual.coefficients, expected.coefficients)
