"""Identify a call without tracing it, if it runs only nljax's own code."""

import hashlib
import io
import pickle
import types
from typing import Any

from nljax._backend.cache import CacheKey

_TRUSTED = "builtins copyreg functools jax jaxlib equinox numpy optax nljax"
"""Their code is fixed by the versions and the sources that every cache key on disk includes."""


class Fingerprinter(pickle.Pickler):
    """Pickles nljax's own objects, without what changes no compiled code.

    An object with an attribute `compiled_as`, such as nests with their labels, counts only by that.
    So calls that differ in labels share a key, and each gets its own labels back in its result.
    """

    def __init__(self, labelled: list[Any] | None = None) -> None:
        super().__init__(file := io.BytesIO())
        self.fast = True  # Without a memo, equal values give equal bytes.
        self._file, self._collects, self._labelled = file, labelled is None, labelled or []

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            if (obj.__module__ or "").partition(".")[0] not in _TRUSTED.split():
                raise pickle.PicklingError
        elif hasattr(type(obj), "compiled_as"):
            if obj not in self._labelled and self._collects:
                self._labelled.append(obj)
            if obj in self._labelled:
                return self._labelled.index(obj), obj.compiled_as
            if obj.has_labels:  # They would be handed to a later caller.
                raise pickle.PicklingError
        return None

    def compute_key(self, value: Any) -> CacheKey | None:
        """None if `value` holds a user's function or class, which only a trace can identify."""
        packed = self._pack_value(value)
        return None if packed is None else CacheKey(hashlib.sha256(packed).hexdigest())

    def pack_result(self, result: Any) -> bytes | None:
        """With references to the labelled objects that `compute_key` collected."""
        return Fingerprinter(self._labelled)._pack_value(result)

    def unpack_result(self, packed: bytes) -> Any:
        labelled = self._labelled

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, pid: Any) -> Any:
                return labelled[pid[0]]

        return Unpickler(io.BytesIO(packed)).load()

    def _pack_value(self, value: Any) -> bytes | None:
        try:
            self.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return None
        return self._file.getvalue()
