"""Invalid tables and options of `fit`."""

import numpy as np
import pytest

import nljax as nl
from tests.tables.samples import (
    CHOSEN,
    ONE_PERIOD_OPTIONS,
    SURVEY,
    SURVEY_OPTIONS,
    TREE_OPTIONS,
    build_one_period,
    build_world_log,
)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (build_one_period(z=5), {"shared": ["x", "z"]}, "'z' never varies"),
        (
            build_one_period(z=2 * build_one_period().x),
            {"shared": ["x", "z"], "nests": {}},
            "'x', 'z'; drop one",
        ),
        (build_one_period(), {"shared": [], "constants": ["a", "b"]}, "gamma of 'ab'"),
        (build_one_period((0, 30, 0)), {}, "'x' can predict some choices perfectly"),
        (build_one_period(), {"nests": {"ab": ["a", "e"]}}, "no target 'e'"),
        (
            build_one_period(),
            {"nests": {"ab": ["a", "b"], "bc": ["b", "c"]}},
            "'b' is in two nests",
        ),
        (build_one_period().iloc[[0, 1, 2, 1]], {}, r"period '1', target 'b'\) comes again"),
        (
            build_one_period(x=[1, np.nan, 0]),
            {},
            r"period '1', target 'b'\) has no number in column 'x'",
        ),
        (build_one_period((9, -1, 5)), {}, "negative number in column 'attacks'"),
        (build_one_period(period=[1, None, 1]), {}, "Row 1 has no 'period'"),
        (build_one_period(available=[1, 0, 1]), {}, "has attacks but is not available"),
        (build_one_period(), {"attacks": "attack"}, "did you mean 'attacks'"),
    ],
)
def test_invalid_attack_log_is_rejected(table, options, message):
    with pytest.raises(ValueError, match=message):
        nl.fit(table, **ONE_PERIOD_OPTIONS | options)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"attacks": CHOSEN.factorize()[0] + 1}, {}, "no period tells its targets apart"),
        ({"attacks": CHOSEN.replace("car", "cab")}, {}, "'cab' in column 'attacks', which is no"),
        ({"attacks": SURVEY.target}, {}, "differs in 'attacks'"),
        ({"period": SURVEY.period.astype(str).replace("7", "NA")}, {}, "Row 24 has no 'period'"),
        (
            {"person": SURVEY.person.astype(str).replace("1", "NA")},
            {"cluster": "person"},
            "no 'person'",
        ),
        ({"cost": SURVEY.cost.astype(str) + " EUR"}, {}, "not a number; .* categorical"),
        ({"cost": SURVEY.cost.astype(object).replace(1.34, "free")}, {}, "'free' is not a number"),
        ({"cost": "₹" + SURVEY.task.astype(str)}, {}, "not a number"),
        ({"cost": SURVEY.task.astype(object).replace(4, "top").astype("category")}, {}, "'top' is"),
        ({"weight": SURVEY.cost}, {"weights": "weight"}, "differs in 'weight'"),
        ({"weight": -1}, {"weights": "weight"}, "0 or more, in column 'weight'"),
        ({}, {"shared": {"cost": 1}}, "fixed at 1, use offset"),
        ({}, {"offset": "cost"}, "each feature once"),
        ({}, {"categorical": ["task"]}, "neither a feature"),
        ({}, {"nests": {"a": ["bus", "b"], "b": ["car", "a"]}}, "cycle"),
        ({}, {"nests": {"a": ["bus"], "b": ["a"], "c": ["a"]}}, "Nest 'a' is in two nests"),
        ({}, {"nests": {"car": ["car", "bus"], "all": ["car", "rail"]}}, "Target 'car' is in two"),
        (
            {},
            TREE_OPTIONS | {"gamma": {"motor": 3, "transit": 2}},
            "'transit' must be at least that of",
        ),
    ],
)
def test_invalid_choice_data_is_rejected(columns, options, message):
    with pytest.raises(ValueError, match=message):
        nl.fit.__wrapped__(SURVEY.assign(**columns), **SURVEY_OPTIONS | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detection": 30}, "detection must be a fraction from 0 to 1"),
        ({"prevention": -0.1}, "prevention must be 0 or more"),
        ({"horizon": 0}, "horizon"),
        ({"detection": 0, "method": "mle"}, "detection needs a pooled fit"),
        ({"prevention": 1, "gamma_bounds": (1, 9)}, "prevention needs a pooled fit"),
    ],
)
def test_invalid_pooling_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        nl.fit(build_world_log("control")[1], **options)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        (argument, value)
        for argument in nl.fit.__wrapped__.__kwdefaults__
        for value in (1.5, SURVEY.cost, {"a": {"b": 1}}, [["cost"]], len)
        if (argument, type(value)) != ("gamma", float)
    ],
)
def test_argument_of_the_wrong_type_raises_a_complete_sentence(argument, value):
    with pytest.raises(ValueError, match=r"[.?]$"):
        nl.fit.__wrapped__(SURVEY, **SURVEY_OPTIONS | {argument: value})
