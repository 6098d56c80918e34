"""Read an attacker and a study's settings from a TOML file."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import nljax as nl
from nljax import checks
from nljax.choice.model import NestedLogit
from nljax.choice.nests import Nests
from nljax.storage import decode_text

_ATTACKER_KEYS = ("w", "c", "gamma", "nests")


def read_settings(path: Path, required: Sequence[str], optional: Sequence[str]) -> dict[str, Any]:
    """Return the settings, with [attacker] as `model`. [attacker.NAME] tables give a mapping."""
    settings = _parse_toml(path)
    attacker = settings.get("attacker")
    tables = [attacker, *attacker.values()] if isinstance(attacker, dict) else []
    for key in {*required, *optional} - set(_ATTACKER_KEYS):
        if any(isinstance(table, dict) and key in table for table in tables):
            raise ValueError(f"{key!r} is under [attacker] in {path}; move it above that line.")
    require_keys(settings, str(path), ["attacker", *required], optional)
    attacker = settings.pop("attacker")
    if isinstance(attacker, dict) and attacker and not attacker.keys() & set(_ATTACKER_KEYS):
        models = {name: _build_attacker(table, path) for name, table in attacker.items()}
        return {"model": models, **settings}
    return {"model": _build_attacker(attacker, path), **settings}


def read_attacker(path: Path) -> NestedLogit:
    """Read only the [attacker] table, so that a study's file can be reused."""
    settings = _parse_toml(path)
    if "attacker" not in settings:
        raise ValueError(f"{path} lacks the table [attacker]; add it.")
    model = _build_attacker(settings["attacker"], path)
    if not isinstance(model, NestedLogit):
        raise ValueError(f"{path} has nests within nests, which design cannot use; give --nests.")
    return model


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(decode_text(path.read_bytes()))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None
    _reject_mixed_booleans(settings, path)
    return settings


def _reject_mixed_booleans(table: dict[str, Any], path: Path) -> None:
    """NumPy would read a `true` among numbers as 1."""
    for key, value in table.items():
        if isinstance(value, dict):
            _reject_mixed_booleans(value, path)
        elif len({isinstance(entry, bool) for entry in jax.tree.leaves(value)}) > 1:
            raise ValueError(f"{key!r} in {path} has true or false among numbers; use one type.")


def _build_attacker(table: Any, path: Path) -> Any:
    if isinstance(table, str):  # The path of a saved fit.
        return nl.load(path.parent / table).model
    require_keys(table, "[attacker]", _ATTACKER_KEYS, [])
    if isinstance(table["nests"], dict):
        return nl.TreeLogit(**table)
    gamma = convert_nest_keys(table["gamma"], Nests.of(table["nests"]))
    return NestedLogit(**table | {"gamma": gamma})


def require_keys(
    table: Any, location: str, required: Sequence[str], optional: Sequence[str]
) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{location} must be a table of keys and values, but it is {table!r:.60}.")
    for key in table:
        checks.check_choice(f"key in {location} called", key, [*required, *optional])
    for key in required:
        if key not in table:
            raise ValueError(f"{location} lacks the key {key!r}; add it.")


def convert_nest_keys(value: Any, nests: Any) -> Any:
    """Map TOML keys, which are always strings, to nest labels, which may be integers."""
    if not isinstance(value, dict):
        return value
    labels = {str(label): label for label in nests.labels}
    return {labels.get(key, key): entry for key, entry in value.items()}
