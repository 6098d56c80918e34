"""The posterior draws that a pooled fit retains, so that a saved fit gives the same advice."""

import base64
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

SAMPLE_SIZE = 512
"""Enough to plan against a quarter, and to evaluate the plan on the others."""

MIN_DETERRED_FRACTION = 0.05
"""If coverage deters a smaller fraction of the draws than this, the log says that it attracts."""

INTERVAL_QUANTILES = 0.05, 0.95


class Draws(NamedTuple):
    """The first `SAMPLE_SIZE` are unconditional. The others all have a negative mean slope.

    The fields that may be None are missing from files before format 4.
    """

    utility: list[Float[np.ndarray, "draws #N"]]
    """For each column of the fit's `utility`."""
    gamma: Float[np.ndarray, "draws G"]
    prevention: Float[np.ndarray, "draws 1"] | None = None
    mean_slope: Float[np.ndarray, "draws 1"] | None = None
    nest_constant: Float[np.ndarray, "draws G"] | None = None
    """With `mean_slope`, the prior mean for a new target of each nest."""

    def select_retained(self, is_deterred: Bool[np.ndarray, " all"]) -> "Draws":
        is_unconditional = np.arange(len(is_deterred)) < SAMPLE_SIZE
        is_retained = is_unconditional | (is_deterred & (is_deterred.cumsum() <= SAMPLE_SIZE))
        return jax.tree.map(lambda array: array[is_retained].astype("<f4"), self)

    def to_base64(self) -> dict[str, Any]:
        """Each array row by row, as little-endian 32-bit floats in base 64."""
        texts = jax.tree.map(lambda a: base64.b64encode(a.tobytes()).decode(), self)._asdict()
        return {"number": len(self.gamma)} | {k: v for k, v in texts.items() if v is not None}

    @classmethod
    def from_base64(cls, number: int, **texts: Any) -> "Draws":
        def decode_array(text: str) -> np.ndarray:
            return np.frombuffer(base64.b64decode(text), "<f4").reshape(number, -1)

        return cls(**jax.tree.map(decode_array, texts))
