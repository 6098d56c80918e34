import jax
import numpy as np

from nljax._backend.linalg import invert_by_sweeps


def test_invert_matches_numpy_and_flags_singular_matrices():
    for size in (3, 7):
        root = np.random.default_rng(size).normal(size=(2, size, size))
        root[1, :, 0] = 0
        matrices = root @ root.swapaxes(1, 2)
        inverse, singular = jax.jit(jax.vmap(invert_by_sweeps))(
            matrices, matrices.diagonal(0, 1, 2)
        )
        np.testing.assert_allclose(inverse[0], np.linalg.inv(matrices[0]), rtol=1e-8)
        np.testing.assert_allclose(matrices[1] @ inverse[1] @ matrices[1], matrices[1])
        assert singular.tolist() == [False, True]
