"""Counter-based uniform numbers, which do not depend on how the work is partitioned.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), seeded from a JAX key. On CPU it
is ten or more times cheaper than JAX's Threefry, which would cost as much as the draw itself.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Integer, PRNGKeyArray, UInt64

from nljax import checks

_ONE_BITS = 0x3FF << 52


def create_stream(key: PRNGKeyArray) -> UInt64[Array, ""]:
    checks.check_key(key)
    return jax.random.bits(key, dtype=jnp.uint64)


def generate_bits(stream: UInt64[Array, ""], counter: Integer[Array, "*shape"]) -> Array:
    bits = stream + (counter.astype(jnp.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31


def sample_uniform(
    stream: UInt64[Array, ""], counter: Integer[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Odd multiples of 2⁻⁵³: never 0 or 1, and 1 − u is exact."""
    mantissa = generate_bits(stream, counter) >> 12
    return lax.bitcast_convert_type(mantissa | _ONE_BITS, jnp.float64) - (1 - 2**-53)


def sample_reserved_uniform(stream: UInt64[Array, ""], count: int) -> Float[Array, " count"]:
    """Uses counters from −3 down: `derive_next_stream` uses −2, and other draws 0 and up."""
    return sample_uniform(stream, -3 - jnp.arange(count))


def derive_next_stream(stream: UInt64[Array, ""]) -> UInt64[Array, ""]:
    """A new stream, from a counter that no draw uses."""
    return generate_bits(stream, jnp.array(-2))
