"""Example attackers, each with coverages that identify it, and a patrol game."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend.compilation import put_on_device
from nljax._backend.device import require_memory
from nljax.choice.model import NestedLogit
from nljax.dynamic.game import MAX_STATES, Game, require_size


def two_by_two() -> tuple[NestedLogit, Float[Array, "3 4"]]:
    """The paper's attacker and its coverages p, q and r (equations 19 and 20)."""
    model = NestedLogit([-2, 3, -1, 1.5], [0.3, -0.2, 0.6, -0.5], [1.5, 2], [0, 0, 1, 1])
    coverage = [[0.25, 0.25, 0.25, 0.25], [0.4, 0.2, 0.2, 0.2], [0.15, 0.2, 0.3, 0.35]]
    return model, put_on_device(np.array(coverage))


def random_instance(
    sizes: Sequence[int], *, coverages: int = 3, seed: int = 0
) -> tuple[NestedLogit, Float[Array, "K N"]]:
    """An attacker with nests of the given sizes, and coverages uniform on [0, 1].

    w is uniform on [−2, −0.5], c on [−0.5, 0.5] and γ on [1.2, 2.5].
    """
    nest_sizes = checks.check_integers("sizes", sizes, 1, 10**7).reshape(-1)
    coverages, targets = checks.check_count("coverages", coverages), int(nest_sizes.sum())
    request = f"{targets:,} targets under {coverages:,} coverages"
    require_memory(request, targets * (2 * coverages + 12), "ask for fewer", host=True)
    rng = np.random.default_rng(checks.check_seed("seed", seed))
    nests = np.repeat(np.arange(len(nest_sizes)), nest_sizes)
    w, c = rng.uniform(-2, -0.5, targets), rng.uniform(-0.5, 0.5, targets)
    model = NestedLogit(w, c, rng.uniform(1.2, 2.5, len(nest_sizes)), nests)
    return model, put_on_device(rng.random((coverages, targets)))


class Park(NamedTuple):
    """A map for `patrol`. The default is a synthetic one with six sites."""

    positions: Any = ((0, 0), (2, 1.2), (2, -1), (4, 1.6), (4.2, -0.6), (6, 0.6))
    """Each site's x and y."""
    values: Any = (1, 3, 2, 5, 4, 6)
    """What a poacher takes at each site."""
    paths: Any = ((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 4), (3, 5), (4, 5))
    """The pairs of sites between which the ranger can walk in one step."""
    village: Any = (1, -2.5)
    """Where the poacher sets out from."""
    station: int = 0
    """The site at which the ranger starts."""


def patrol(
    park: Park | None = None, *, steps: int = 6, capture: float | int = 0.8
) -> tuple[Game, Float[Array, "3"]]:
    """A ranger against a poacher, as a dynamic game and a θ.

    A state is the ranger's site, and the first layer has only the station. The ranger's action is
    the site to guard next: the same one, or one along a path. The poacher's reply is the site to
    poach, where a ranger catches them with probability `capture`. The ranger loses the value taken.
    The poacher's features are that value, the distance from the village, and the chance of capture.
    """
    park = Park() if park is None else park
    if not isinstance(park, Park):
        raise ValueError(f"park must be an nljax.examples.Park, not a {type(park).__name__}.")
    positions = checks.check_finite("positions", park.positions)
    values = checks.check_finite("values", park.values)
    site_count, village = values.size, checks.check_finite("village", park.village)
    paths = checks.check_integers("paths", park.paths, 0, site_count - 1)
    paths = paths if paths.size else paths.reshape(0, 2)
    shapes = values.shape, positions.shape, village.shape, paths.shape[1:]
    if shapes != ((site_count,), (site_count, 2), (2,), (2,)):
        raise ValueError(
            "A park needs a value and an (x, y) for each site, an (x, y) for its village, and a "
            "pair of sites for each path."
        )
    station = checks.check_count("station", park.station, 0, site_count - 1)
    steps = checks.check_count("steps", steps)
    require_size((1, *[site_count] * min(steps - 1, MAX_STATES)), site_count, site_count, 3)
    checked_capture = checks.check_scalar("capture", capture)
    checks.require_entries("capture", checked_capture, lambda x: x <= 1, "at most 1")

    reachable = np.eye(site_count, dtype=bool)
    reachable[paths[:, 0], paths[:, 1]] = reachable[paths[:, 1], paths[:, 0]] = True
    capture_prob = capture * np.eye(site_count)  # Indexed by (ranger's site, poacher's site).
    loss, distance = values * (1 - capture_prob), np.linalg.norm(positions - village, axis=1)
    features = np.stack(np.broadcast_arrays(loss, distance, capture_prob), axis=-1)
    available = [reachable[[station]], *[reachable] * (steps - 1)]
    reward = [np.broadcast_to(-loss, (len(mask), site_count, site_count)) for mask in available]
    next_state = np.eye(site_count)[:, None]
    transition = [np.broadcast_to(next_state, (*layer.shape, site_count)) for layer in reward[:-1]]
    return Game(reward, transition, features, available), put_on_device(np.array([1, -0.6, -3]))
