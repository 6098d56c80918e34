"""The version space: the θ in the unit ball that are consistent with the observed replies.

Each cut is relaxed by twice the follower's tie tolerance. So the true θ is never cut off, and the
origin is always strictly feasible, which gives the search for new particles an initial point.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt64

from nljax._backend.special import normal_quantile
from nljax.dynamic.follower import TIE_TOLERANCE
from nljax.sampling.uniform import sample_uniform

_MAX_NEWTON_STEPS = 200
"""Only a guard against rounding. The search converges long before it."""

_VIOLATED_RELEVANCE, _INITIAL_RELEVANCE = 1e9, 0.01
"""A new cut's relevance: above every other's if a particle violates it, and otherwise below that
of any cut that a chord has just hit."""

_RELEVANCE_DECAY = 0.5
"""Each resampling multiplies a cut's relevance by this."""


class VersionSpace(NamedTuple):
    cuts: Float[Array, "cuts p"]
    """Rows c with c·θ ≥ 0. Unused rows are 0."""
    relevance: Float[Array, " cuts"]
    """A decaying count of the hit-and-run chords that end on each cut; none on a redundant one."""
    particles: Float[Array, "p count"]
    """Uniformly distributed over the space."""

    @classmethod
    def from_unit_ball(
        cls, stream: UInt64[Array, ""], p: int, particle_count: int, max_cuts: int
    ) -> "VersionSpace":
        # Dropping two coordinates of a point on a sphere leaves it uniform in the ball.
        counters = jnp.arange((p + 2) * particle_count).reshape(p + 2, -1)
        z = normal_quantile(sample_uniform(stream, counters))
        cuts, relevance = jnp.zeros((max_cuts, p)), jnp.zeros(max_cuts)
        return cls(cuts, relevance, z[:p] / jnp.linalg.norm(z, axis=0))

    @property
    def thetas(self) -> Float[Array, "p count"]:
        """The particles, projected onto the unit sphere."""
        return self.particles / jnp.linalg.norm(self.particles, axis=0)

    @property
    def refutable_thetas(self) -> Float[Array, "p count"]:
        """`thetas`, with each one outside the space replaced by a copy of one inside.

        A short particle may violate a cut by less than `tolerance` while its unit vector violates
        it by more. The same reply would then contradict that vector repeatedly, and never cut it.
        """
        inside = self.contains(self.thetas)
        substitute = self.thetas[:, inside.argmax(), None]
        return jnp.where(inside | ~inside.any(), self.thetas, substitute)

    @property
    def tolerance(self) -> float:
        return 2 * TIE_TOLERANCE * math.sqrt(len(self.particles))

    def contains(self, thetas: Float[Array, "p k"]) -> Bool[Array, " k"]:
        return (self.cuts @ thetas > -self.tolerance).all(0)

    def add_cuts(self, rows: Float[Array, "r p"]) -> "VersionSpace":
        """Evict the cuts of lowest relevance to make room, which only widens the space."""
        cuts, capacity = jnp.concatenate([self.cuts, rows]), len(self.cuts)
        violated = (rows @ self.particles < -self.tolerance).any(1)
        relevance = jnp.where(violated, _VIOLATED_RELEVANCE, _INITIAL_RELEVANCE)
        relevance = jnp.append(self.relevance, relevance)
        earlier = jnp.arange(len(cuts)) < jnp.arange(capacity, len(cuts))[:, None]
        repeated = ((jnp.abs(rows[:, None] - cuts).max(-1) < 1e-12) & earlier).any(1)
        unused = (jnp.abs(cuts).max(1) < 1e-12) | jnp.pad(repeated, (capacity, 0))
        _, top = lax.top_k(jnp.where(unused, -1, relevance).astype("f4"), capacity)
        cuts = jnp.where(unused[:, None], 0, cuts)
        return VersionSpace(cuts[top], relevance[top], self.particles)

    def resample_particles(
        self, stream: UInt64[Array, ""], frozen: Bool[Array, " count"]
    ) -> "VersionSpace":
        """Move every particle by hit-and-run, except the `frozen` ones that satisfy the cuts."""
        inside = self.contains(self.particles)
        particles, hits = self._move_particles(stream, lambda u: u)
        old = jnp.where(self.relevance == _VIOLATED_RELEVANCE, _INITIAL_RELEVANCE, self.relevance)
        relevance = old * _RELEVANCE_DECAY + hits
        particles = jnp.where(frozen & inside, self.particles, particles)
        return VersionSpace(self.cuts, relevance, particles)

    def sample_corners(self, stream: UInt64[Array, ""]) -> Float[Array, "p count"]:
        """Unit vectors near intersections of many cuts, which uniform draws seldom approach."""
        particles, _ = self._move_particles(stream, lambda u: jnp.where(u < 0.5, 0.02, 0.98))
        return particles / jnp.linalg.norm(particles, axis=0)

    def _move_particles(
        self, stream: UInt64[Array, ""], to_chord_fraction: Callable[[Array], Array]
    ) -> tuple[Float[Array, "p count"], Float[Array, " cuts"]]:
        p, count = self.particles.shape
        inside = self.contains(self.particles)
        mean = (self.particles * inside).sum(1) / jnp.maximum(inside.sum(), 1)
        centre, axes = _fit_dikin_ellipsoid(self.cuts, self.tolerance, mean)
        u = sample_uniform(stream, jnp.arange((4 * p + 8) * (p + count))).reshape(-1, p + count)
        start = jnp.where(inside, self.particles, centre[:, None])
        directions = normal_quantile(u[:, :p]) @ axes.T
        return _run_hit_and_run(self, start, directions, to_chord_fraction(u[:, p:]))


def _fit_dikin_ellipsoid(
    cuts: Float[Array, "cuts p"], tolerance: float, start: Float[Array, " p"]
) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """The analytic centre, and the axes of its Dikin ellipsoid, along which thin cones still mix.

    Newton's method runs in the last step's axes, so that cones of width 10⁻⁹ lose no digits.
    """
    p = len(start)
    # This weight on the ball's barrier keeps the centre at the particles' depth.
    weight = 1 + (cuts != 0).any(1).sum() / p
    lengths = 2.0 ** -jnp.arange(8.0)

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, axes, _, step_count = state
        slack, gap = cuts @ z + tolerance, 1 - z @ z
        rows = jnp.concatenate([cuts / slack[:, None], -2 * jnp.sqrt(weight) * z[None] / gap])
        hessian_root = jnp.concatenate([rows, jnp.sqrt(2 * weight / gap) * jnp.eye(p)])
        axes = _whiten_axes(hessian_root, axes)
        gradient = (rows[:-1].sum(0) - 2 * weight * z / gap) @ axes
        decrement = jnp.linalg.norm(gradient)
        trials = z[:, None] + (axes @ gradient)[:, None] * jnp.append(lengths, 1 / (1 + decrement))
        ratios = jnp.maximum((cuts @ trials + tolerance) / slack[:, None], 0)
        barrier = jnp.log(ratios).sum(0) + weight * jnp.log(jnp.maximum(1 - (trials**2).sum(0), 0))
        return trials[:, barrier.argmax()], axes, decrement, step_count + 1

    state = start, jnp.eye(p), jnp.array(jnp.inf), jnp.array(0)
    state = lax.while_loop(lambda s: (s[2] > 0.5) & (s[3] < _MAX_NEWTON_STEPS), take_step, state)
    return state[0], state[1]


def _whiten_axes(rows: Float[Array, "r p"], axes: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """New axes for which `rows @ axes` has orthonormal columns, by modified Gram–Schmidt."""
    columns = jnp.arange(len(axes))

    def project_out(j: Array, augmented: Array) -> Array:
        dots = (augmented[:, : len(rows)] * augmented[j, : len(rows)]).sum(1)
        factors = jnp.where(columns == j, 1 - lax.rsqrt(dots[j]), dots / dots[j])
        return augmented - jnp.where(columns >= j, factors, 0)[:, None] * augmented[j]

    augmented = jnp.concatenate([rows @ axes, axes]).T
    return lax.fori_loop(0, len(axes), project_out, augmented)[:, len(rows) :].T


def _run_hit_and_run(
    space: VersionSpace,
    start: Float[Array, "p count"],
    directions: Float[Array, "steps p"],
    fractions: Float[Array, "steps count"],
) -> tuple[Float[Array, "p count"], Float[Array, " cuts"]]:
    """Move each particle to a fraction of its chord along each direction; count hits per cut."""
    directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)

    def take_step(carry: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[Any, Array]:
        (z, slack), (direction, rate, fraction) = carry, inputs
        offset = (z * direction).sum(0)
        half_chord = jnp.sqrt(jnp.maximum(offset**2 + 1 - (z**2).sum(0), 0))
        crossing = -slack / rate
        low = jnp.maximum(jnp.where(rate > 0, crossing, -jnp.inf).max(0), -offset - half_chord)
        high = jnp.minimum(jnp.where(rate < 0, crossing, jnp.inf).min(0), half_chord - offset)
        length = low + fraction * (high - low)
        carry = z + length * direction, slack + length * rate
        return carry, ((crossing == low) | (crossing == high)).sum(1, dtype="i4")

    inputs = directions[..., None], (directions @ space.cuts.T)[..., None], fractions
    (z, _), hits = lax.scan(take_step, (start, space.cuts @ start + space.tolerance), inputs)
    return z, hits.sum(0, dtype=float)
