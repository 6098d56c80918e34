"""The brief reports the numbers of its `Advice`, with a verdict that matches the interval."""

import base64
import dataclasses
import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import nljax as nl

ROOT = Path(__file__).parents[2]
PAYOFFS = ROOT / "examples/payoffs.csv"
COLUMNS = ["mean", "low", "high"]
CURVE = pd.DataFrame([[-5, -6, -4], [-3, -4, -2]], [1, 2], COLUMNS, dtype=float)


@pytest.fixture(scope="module")
def fit():
    return nl.fit(ROOT / "examples/attacks.csv")


@pytest.fixture(scope="module")
def advice(fit):
    return fit.defend(PAYOFFS, 2)


def render_page(advice, **changes):
    html = nl.render_brief(dataclasses.replace(advice, **changes), budget_curve=CURVE)
    page = BeautifulSoup(html, "html.parser")
    assert not re.search(r"\b(nan|None|inf)\b", get_text(page.body))
    return page


def get_text(element):
    return " ".join(element.get_text().split())


def get_rows(page, caption):
    (table,) = (
        table for table in page.find_all("table") if get_text(table.caption).startswith(caption)
    )
    return [[get_text(cell) for cell in row.find_all(["th", "td"])] for row in table.tbody("tr")]


def test_page_is_self_contained_and_lists_changes_and_assumptions(advice):
    page = render_page(advice)
    assert not page.select("script, link, [href]")
    assert not plt.get_fignums()
    assert len(page("figure")) == len(page.select("[src]")) == 3
    for figure in page("figure"):
        assert get_text(figure.figcaption)
        content = base64.b64decode(figure.img["src"].removeprefix("data:image/png;base64,"))
        assert plt.imread(io.BytesIO(content)).std() > 0

    change = (advice.targets.planned - advice.targets.current).sort_values()
    for caption, names in (
        ("Patrol more", change[change > 0][::-1]),
        ("Patrol less", change[change < 0]),
    ):
        table = advice.targets.loc[names.index]
        expected = [
            [row.Index, f"{row.current:.1%}", f"{row.planned:.1%}"] for row in table.itertuples()
        ]
        assert get_rows(page, caption) == expected
    assert advice.assumptions
    assert set(advice.assumptions) <= {get_text(item) for item in page("li")}


@pytest.mark.parametrize(
    ("gain", "verdict", "estimate"),
    [
        (
            [12345, 0.5, 2e4],
            "very likely better",
            "12,300 per attack (90% interval 0.5 to 20,000).",
        ),
        ([1, -0.5, 2], "cannot show whether", "(90% interval −0.5 to 2). The interval includes 0"),
        ([-1, -2, -0.5], "very likely worse", "−1 per attack (90% interval −2 to −0.5)."),
        ([1, np.nan, np.nan], "do better than current coverage, but", "is 1 per attack. This"),
        ([-1, np.nan, np.nan], "no better than current coverage, but", "is −1 per attack. This"),
    ],
)
def test_verdict_matches_the_interval(advice, gain, verdict, estimate):
    gains = pd.DataFrame([gain] * 2, advice.gain.index, COLUMNS, float)
    section = render_page(advice, gain=gains).select_one(".verdict")
    assert verdict in get_text(section.strong)
    assert estimate in get_text(section)
    assert ("positive" in section["class"]) == (verdict == "very likely better")


def test_verdict_mentions_a_change_in_the_number_of_patrols(advice):
    table = advice.targets.assign(planned=0.5)
    text = get_text(render_page(advice, targets=table.assign(current=0.25)))
    assert "more patrols: 3 a day against 1.5 now" in text
    text = get_text(render_page(advice, targets=table.assign(current=0.5)))
    assert "a day against" not in text
    assert "The plan is the same as current coverage." in text


@pytest.mark.parametrize("prevented", [[0, 0, 0], [4, -1e-11, 7], [-2, -3, -1]])
def test_incident_counts(advice, prevented):
    incidents = pd.DataFrame([prevented, [9, 8, 10]], ["prevented", "moved"], COLUMNS, float)
    text = get_text(render_page(advice, incidents=incidents))
    assert "moved to other targets: 9 (90% interval 8 to 10)" in text
    assert ("Attacks prevented" in text) == any(prevented)
    assert ("means more attacks" in text) == (prevented[0] < 0)


def test_fit_without_intervals_or_current_coverage():
    page = render_page(nl.load(ROOT / "tests/kept/fit_1.json").defend(PAYOFFS, 2))
    assert "better than uniform coverage" in get_text(page.strong)
    assert "90%" not in get_text(page)
    assert np.shape(get_rows(page, "Patrol most")) == (6, 2)


def test_many_targets_are_truncated_except_in_the_full_table(advice):
    planned = np.arange(1, 1001) / 1000
    table = pd.DataFrame({"current": 0.25, "planned": planned}, [f"t{i}" for i in range(1000)])
    page = render_page(advice, targets=table, new_targets=table.index[:20].tolist())
    assert [row[0] for row in get_rows(page, "Patrol more (the top 8 of 750)")] == [
        f"t{index}" for index in range(999, 991, -1)
    ]
    assert len(get_rows(page.details, "All targets")) == 1000
    assert "t6, t7 and 12 more." in get_text(page)


@pytest.mark.filterwarnings("error:Glyph")
def test_user_text_is_not_interpreted(advice):
    label = '<u title="x">&amp; {{ 1 }} $^$\x1b\u202e'
    names = {"closed_targets", "new_targets", "unused_columns", "assumptions"}
    targets = advice.targets.rename(index={"cargo": label})
    page = render_page(advice, targets=targets, **{name: [label] for name in names})
    assert not page("u")
    # Once for each list, once in a table of changes and once in the table of all targets.
    assert get_text(page).count(r'<u title="x">&amp; {{ 1 }} $^$\x1b\u202e') == len(names) + 2


def test_proposed_plan_in_page_and_figure(fit):
    plan = pd.DataFrame({"target": ["cargo", "harbour"], "coverage": [1, 0.75]})
    advice = fit.evaluate_plan(PAYOFFS, plan)
    page = render_page(advice)
    assert "Your proposed coverage is very likely worse than current coverage." in get_text(page)
    assert "The plan is very likely better than your proposed coverage." in get_text(page)
    assert {row[0]: row[3] for row in get_rows(page, "All targets")}["harbour"] == "75.0%"

    coverage_ax, value_ax = nl.plot.coverage(advice).axes
    (line,) = (line for line in coverage_ax.lines if line.get_label() == "proposed")
    names = [label.get_text() for label in coverage_ax.get_yticklabels()]
    np.testing.assert_array_equal(line.get_xdata(), advice.targets.proposed[names])
    assert value_ax.lines[-1].get_ydata() == advice.value.loc["proposed", "mean"]
    assert value_ax.lines[-1].get_color() == line.get_color()
