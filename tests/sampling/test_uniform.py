import jax.numpy as jnp

from nljax.sampling.uniform import generate_bits


def test_bits_match_published_splitmix64_values():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert generate_bits(jnp.uint64(1234567), jnp.arange(3)).tolist() == published
