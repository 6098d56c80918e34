import numpy as np
import pytest

from nljax.dynamic import Game

VALID_ARGUMENTS = {
    "reward": [np.ones((1, 2, 2)), np.ones((2, 2, 2))],
    "transition": [np.full((1, 2, 2, 2), 0.5)],
    "features": np.eye(2)[..., None],
}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transition": [np.full((1, 2, 2, 2), 0.4)]}, r"sum\(-1\) must be 1, but .* is 0.8"),
        ({"transition": [np.tile([2, -1], (1, 2, 2, 1))]}, "0 or more"),
        ({"transition": [np.ones((1, 2, 2, 1))]}, r"shape \(1, 2, 2, 2\)"),
        ({"transition": []}, "one layer fewer"),
        ({"reward": [np.ones((1, 2, 2)), np.ones((2, 3, 2))]}, r"reward\[1\] must have the shape"),
        (
            {"reward": [np.full((1, 2, 2), np.nan), np.ones((2, 2, 2))]},
            r"reward\[0\] must be finite",
        ),
        ({"reward": []}, "at least one layer"),
        ({"features": np.eye(2)}, "features must have the shape"),
        ({"features": np.ones((2, 2, 33))}, "33 features; use at most 32"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        Game(**VALID_ARGUMENTS | overrides)
