"""Reading the table and the incidents that `fit` receives."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from nljax.tables.readers import cells
from nljax.tables.readers.incidents import count_incidents
from nljax.tables.readers.panel import Panel
from tests.tables.samples import (
    ATTACKS,
    CHOSEN,
    INCIDENTS,
    LOGIT_OPTIONS,
    ONE_PERIOD_OPTIONS,
    PATROLS,
    SURVEY,
    SURVEY_OPTIONS,
    TRANSIT_OPTIONS,
    build_one_period,
    sample_scarce_case,
)


def test_incidents_are_counted_by_week_and_missing_rows_have_zero_coverage(transit_fit):
    patrols, incidents = pd.read_csv(PATROLS, parse_dates=["week"]), pd.read_csv(INCIDENTS)
    date = pd.to_datetime(incidents.date, dayfirst=True)
    hours = patrols.pivot(index="week", columns="station", values="hours").fillna(0)
    counts = pd.crosstab(date - pd.to_timedelta(date.dt.day_of_week, "D"), incidents.station)
    counts = counts.reindex_like(hours).fillna(0)[transit_fit.targets].to_numpy()
    array_fit = nl.pooled(counts, hours[transit_fit.targets].to_numpy() / 56, transit_fit.nests)
    assert (transit_fit.attacks, transit_fit.periods, len(transit_fit.targets)) == (134, 52, 30)
    assert_allclose(transit_fit.model.w, array_fit.model.w, atol=1e-6)
    assert_allclose(transit_fit.log_likelihood, array_fit.log_likelihood)
    unattacked = np.array(transit_fit.targets)[counts.sum(0) == 0]
    assert len(unattacked) == 4
    probabilities = transit_fit.predict(PATROLS).groupby("station").probability.mean()
    assert probabilities[unattacked].min() > 0.005

    scores = transit_fit.held_out(PATROLS, folds=2, incidents=INCIDENTS).log_likelihood
    attacked = counts[counts.sum(1) > 0]
    shares = [(half.sum(0) + 0.5) / (half.sum() + 15) for half in (attacked[1::2], attacked[::2])]
    expected = sum((attacked[k::2] @ np.log(shares[k])).sum() for k in (0, 1))
    assert_allclose(scores["past shares"], expected)
    assert scores["past shares"] < scores["this model"] < transit_fit.log_likelihood


@pytest.mark.parametrize(
    ("weeks", "dates", "message"),
    [
        (["2026-01-05", "2026-01-12"], ["2026-01-18", "2026-01-19"], "Row 1 .* outside all"),
        (["2026-01-05", "2026-01-12"], ["2026-01-04"], "Row 0 .* outside all"),
        (["2026-01-05", "2026-01-12", "2026-01-26"], ["20/01/2026"], "outside all"),
        (["2026-01", "2026-02"], ["28 Feb 2026 23:00", "2026-03-01"], "Row 1 .* outside all"),
        (["2026-01-05", "2026-01-13", "2026-01-19", "2026-06-01"], ["2026-03-03"], "outside all"),
        (["2026-01", "2026-02"], ["Thu 10:30 01/02/2026"], "day or month may come first"),
        (["2026-01", "2026-02"], ["01/02/2026"], "day or month may come first"),
        (["2026-01-05", "2026-01-12"], ["2026-01-05", "soon"], "Row 1 .* 'soon' where a date"),
        (["1", "2"], ["2026-01-05"], "Row 0 of the patrols has '1' where a date"),
    ],
)
def test_out_of_range_or_ambiguous_incident_dates_are_rejected(weeks, dates, message):
    patrols = pd.DataFrame(
        {"period": weeks * 2, "target": sorted("ab" * len(weeks)), "coverage": 1}
    )
    with pytest.raises(ValueError, match=message):
        nl.fit(patrols, incidents=pd.DataFrame({"date": dates, "target": "a"}))


def test_incident_date_formats_and_count_column():
    weeks = pd.period_range("2026-01-05", periods=10, freq="W")
    patrols = pd.DataFrame({"period": weeks, "target": "a", "coverage": 1})
    panel = Panel.from_table(
        cells.read_columns(patrols, ["period", "target"], []), "period", "target"
    )
    dates = ["Tue 03/02/2026", "10:30 13/02/26", "2026-02-04T00:10:00.000Z", "3-Feb-26"]
    dates += ["2026-02-06 23:50:00 UTC", "2026-02-02 00:10:00+01", "2026-02-08 23:59:00.123-05:00"]
    incidents = pd.DataFrame({"date": dates, "target": "a"})
    columns = {"target": "target", "attacks": "attacks", "decimal": None}
    for table, weight in [(incidents, 1), (incidents.assign(attacks=3), 3)]:
        counts = count_incidents(table, panel, columns)
        assert counts[:, 0].tolist() == [0, 0, 0, 0, 6 * weight, weight, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="depends on the time zone"):
        count_incidents(incidents[:1].assign(date="2026-02-02T00:10:00.000Z"), panel, columns)
    with pytest.raises(ValueError, match="column 'count'; call it 'attacks'"):
        count_incidents(incidents.assign(Count=2), panel, columns)


def test_coverage_in_the_wrong_units_is_rejected():
    log = pd.read_csv(ATTACKS)
    with pytest.raises(ValueError, match="a share already"):
        nl.fit(log.assign(coverage=log.coverage.map("{:.0%}".format)), full_coverage=100)
    with pytest.raises(ValueError, match="outside 0 to 1"):
        nl.fit(log.assign(coverage=log.coverage + 1e-15)).predict(
            log.eval("coverage = 56 * coverage")
        )


def test_unknown_target_and_omitted_zero_rows_are_rejected():
    incidents = pd.read_csv(INCIDENTS)
    incidents.loc[7, "station"] = "Harbor"
    with pytest.raises(ValueError, match="Row 7 of the incidents is at 'Harbor'"):
        nl.fit(PATROLS, incidents=incidents, full_coverage=56, **TRANSIT_OPTIONS)
    with pytest.raises(ValueError, match="seems to list only the rows with attacks"):
        nl.fit(sample_scarce_case(0)[1].query("attacks > 0"))


def encode_file_variants(text):
    header, *rows = text.splitlines()
    european = text.replace(",", ";").replace(".", ",")
    yield f"Attacks, é\n\n{european}\n;;;;\n".encode("cp1252")
    yield text.replace(",", "\t").encode("utf-16")
    yield "\r\n".join(["\ufeff" + header.upper().replace(",", " , "), *rows[::-1], ""]).encode()
    yield text.replace("air", "aír").replace("aír", "ai\u0301r", 1).encode()
    yield text.replace("3,cargo", "3, Cargo ").replace("\n5,", "\n\n5,").encode()


def test_encodings_delimiters_and_workbooks_give_the_same_fit(tmp_path):
    expected = nl.fit(ATTACKS).coefficients
    for content in encode_file_variants(ATTACKS.read_text()):
        (tmp_path / "log.csv").write_bytes(content)
        assert_allclose(nl.fit(tmp_path / "log.csv").coefficients, expected, rtol=1e-6)
    pd.read_csv(ATTACKS).to_excel(tmp_path / "log.xlsx", index=False, startrow=2, startcol=1)
    assert_allclose(nl.fit(tmp_path / "log.xlsx").coefficients, expected, rtol=1e-6)
    typo = pd.read_csv(ATTACKS)
    typo.loc[2, "target"] = "crago"
    assert "'crago' is in one period only" in nl.fit(typo, shared=["coverage"]).summary()
    for ambiguous in ("1,200", "1.200"):
        with pytest.raises(ValueError, match="decimals or thousands"):
            nl.fit(build_one_period([ambiguous, "16", "5"]), **ONE_PERIOD_OPTIONS)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (SURVEY.drop(columns="period"), {"period": ["person", "task"]}),
        (SURVEY.assign(chosen=CHOSEN), {"attacks": "chosen"}),
        (
            SURVEY.assign(chosen=CHOSEN.str.upper().where(SURVEY.target == "car")),
            {"attacks": "chosen"},
        ),
        (SURVEY.assign(weight=7.0), {"weights": "weight"}),
        (SURVEY.assign(size=SURVEY.period), {"offset": "size"}),
        (SURVEY.astype(str), {}),
        (SURVEY.astype({"attacks": "category"}), {}),
    ],
)
def test_equivalent_tables_give_the_same_coefficients(survey_fit, table, options):
    assert_allclose(
        nl.fit(table, **SURVEY_OPTIONS | options).coefficients, survey_fit.coefficients, 1e-5
    )


def test_na_string_is_a_missing_nest_but_a_valid_target():
    nests = SURVEY.target.map({"car": "private", "walk": "private"}).fillna("NA")
    table = SURVEY.assign(nest=nests).replace({"target": {"bus": "NA"}})
    fit = nl.fit(pd.concat([table, pd.DataFrame("NA", [999], table.columns)]), **LOGIT_OPTIONS)
    assert_allclose(fit.log_likelihood, -159.968870)
    assert fit.targets[1] == "NA"


def test_wide_table_error_gives_a_working_reshape_call(tmp_path, survey_fit):
    frame = SURVEY.assign(chosen=CHOSEN).pivot(
        index=["period", "chosen"], columns="target", values=["cost", "time"]
    )
    frame = frame.set_axis(map("_".join, frame.columns), axis=1).reset_index()
    with pytest.raises(ValueError, match="wide table") as error:
        nl.fit(frame, **SURVEY_OPTIONS, attacks="chosen")
    long_table = eval(str(error.value).partition(" target with ")[2].rstrip("."))
    assert_allclose(
        nl.fit(long_table, **SURVEY_OPTIONS, attacks="chosen").coefficients,
        survey_fit.coefficients,
        1e-6,
    )
    frame.to_csv(tmp_path / "wide.csv")
    output = CliRunner().invoke(app, ["fit", str(tmp_path / "wide.csv")]).output
    assert "wide table" in output
    assert "pd." not in output
