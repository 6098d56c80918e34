"""A fit's fields as versioned JSON."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nljax.tables.advice.assumptions import Prevention, Slope
from nljax.tables.advice.new_targets import TargetSpreads
from nljax.tables.fitting.draws import Draws

FORMAT, FORMAT_VERSION = "nljax fit", 4

_FRAME_FIELDS = ("coefficients", "gamma", "utility", "calibration", "usual")
_RECORD_TYPES = {"mean_slope": Slope, "prevention": Prevention, "target_spreads": TargetSpreads}
_NON_FINITE: dict[Any, float] = {None: math.nan, "-inf": -math.inf}
"""JSON has neither NaN nor infinity."""


def encode_fields(fields: dict[str, Any]) -> str:
    saved = {"format": FORMAT, "format_version": FORMAT_VERSION, **fields}
    encoders: dict[str, Any] = {"draws": Draws.to_base64, "covariances": _encode_covariances}
    encoders |= dict.fromkeys(_FRAME_FIELDS, _encode_frame)
    encoders |= {name: record._asdict for name, record in _RECORD_TYPES.items()}
    saved |= {k: encode(fields[k]) for k, encode in encoders.items() if fields[k] is not None}
    return json.dumps(saved, indent=1, allow_nan=False)


def read_fields(path: str | os.PathLike[str], names: list[str]) -> dict[str, Any]:
    try:
        saved = json.loads(Path(path).read_bytes())
        if saved["format"] == FORMAT and saved["format_version"] in range(1, FORMAT_VERSION + 1):
            upgrades = _upgrade_format_1, _upgrade_format_2, _upgrade_format_3
            for upgrade in upgrades[saved["format_version"] - 1 :]:
                saved = upgrade(saved)
            saved |= {k: _decode_frame(saved[k]) for k in _FRAME_FIELDS if saved[k] is not None}
            saved["calibration"] = saved["calibration"].reset_index(drop=True)
            decoders = {"draws": Draws.from_base64, "covariances": _decode_covariances}
            for name, decode in (decoders | _RECORD_TYPES).items():
                saved[name] = saved[name] and decode(**saved[name])
            return {name: saved[name] for name in names}
        hint = f"its format is {saved['format']!r} {saved['format_version']}; upgrade nljax"
    except (ValueError, KeyError, TypeError, AttributeError):
        hint = "write one with nljax fit"
    raise ValueError(f"{path} is not a fit that this nljax reads; {hint}.")


def _upgrade_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It holds a maximum-likelihood fit, without the log's mean coverage or the fit's options."""
    missing = dict.fromkeys(["mean_slope", "dispersion", "draws", "usual", "options"])
    columns = {"coverage": "coverage", "full_coverage": None, "incidents": False, "decimal": None}
    defaults = {"method": "mle", "findings": [], "coverage_is_share": True}
    return saved | missing | defaults | {"columns": columns | saved["columns"]}


def _upgrade_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """It has no covariance, weights, levels or nests within nests."""
    columns = saved["columns"] | {"weights": None, "categorical": [], "levels": {}}
    return saved | {"parents": {}, "covariances": None, "columns": columns}


def _upgrade_format_3(saved: dict[str, Any]) -> dict[str, Any]:
    """Its risk is constant, every attack is recorded, and none is prevented."""
    missing = dict.fromkeys(["prevention", "horizon", "attacks_per_period", "target_spreads"])
    options = saved["options"] and saved["options"] | {"drift": False}
    return saved | missing | {"options": options}


def _encode_covariances(covariances: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """The names, and each matrix's lower triangle row by row."""
    encoded = {"names": covariances["stderr"].index.tolist()}
    for kind, matrix in covariances.items():
        triangle = matrix.to_numpy()[np.tril_indices(len(matrix))]
        encoded[kind] = np.where(np.isfinite(triangle), triangle, np.array(None)).tolist()
    return encoded


def _decode_covariances(names: list[str], **triangles: list[Any]) -> dict[str, pd.DataFrame]:
    rows, columns = np.tril_indices(len(names))
    covariances = {}
    for kind, triangle in triangles.items():
        matrix = np.empty((len(names), len(names)))
        matrix[rows, columns] = matrix[columns, rows] = np.array(triangle, float)
        covariances[kind] = pd.DataFrame(matrix, names, names)
    return covariances


def _encode_frame(frame: pd.DataFrame) -> dict[str, dict[str, Any]]:
    def encode_cell(value: Any) -> Any:
        return None if pd.isna(value) else "-inf" if value == -math.inf else value

    rows = frame.to_dict("index").items()
    return {str(key): {str(k): encode_cell(v) for k, v in row.items()} for key, row in rows}


def _decode_frame(rows: dict[str, dict[str, Any]]) -> pd.DataFrame:
    cells = ({k: _NON_FINITE.get(v, v) for k, v in row.items()} for row in rows.values())
    return pd.DataFrame(cells, list(rows))
