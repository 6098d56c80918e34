"""The normal quantile in elementwise arithmetic, which XLA vectorizes on every device.

On a CPU, `jax.scipy.special.ndtri` costs several times the whole binomial draw that needs it.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nljax._backend.device import materialize_on_cpu

# Wichura's algorithm AS 241 (Applied Statistics 37, 1988): numerator and denominator, each with
# its constant term first.
# fmt: off
_CENTRE = (
    (3.3871328727963665, 133.14166789178438, 1971.5909503065513, 13731.69376550946,
     45921.95393154987, 67265.7709270087, 33430.57558358813, 2509.0809287301227),
    (1.0, 42.31333070160091, 687.1870074920579, 5394.196021424751,
     21213.794301586597, 39307.89580009271, 28729.085735721943, 5226.495278852854),
)
_TAIL = (
    (1.4234371107496835, 4.630337846156546, 5.769497221460691, 3.6478483247632045,
     1.2704582524523684, 0.2417807251774506, 0.022723844989269184, 7.745450142783414e-4),
    (1.0, 2.053191626637759, 1.6763848301838038, 0.6897673349851,
     0.14810397642748008, 0.015198666563616457, 5.475938084995345e-4, 1.0507500716444169e-9),
)
# fmt: on


def normal_quantile(u: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Φ⁻¹(u) for u in [2⁻⁵³, 1): to 10⁻¹⁴, and to 10⁻¹⁰ in the last 10⁻¹¹ of each tail."""
    return _evaluate_wichura(u - 0.5, jnp.minimum(u, 1 - u))


def erf_inv(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Φ⁻¹((1 + x)/2)/√2, as exact as `normal_quantile`. It makes `jax.random.normal`'s draws."""
    return jnp.where(
        abs(x) == 1, x * jnp.inf, _evaluate_wichura(x / 2, (1 - abs(x)) / 2) * math.sqrt(0.5)
    )


def _evaluate_wichura(
    offset: Float[Array, "*shape"], nearer: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Φ⁻¹(u), from u − ½ and the mass of the nearer tail."""
    inner = 0.180625 - offset**2
    # Flattened, because XLA leaves the logarithm scalar where the last axis is under 32 long.
    outer = jnp.sqrt(-materialize_on_cpu(jnp.log(nearer.ravel()))).reshape(inner.shape) - 1.6
    numerator, denominator = (
        jnp.where(
            inner >= 0, jnp.polyval(np.flip(centre), inner), jnp.polyval(np.flip(tail), outer)
        )
        for centre, tail in zip(_CENTRE, _TAIL, strict=True)
    )
    return jnp.where(inner >= 0, offset, jnp.sign(offset)) * numerator / denominator
