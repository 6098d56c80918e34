import jax
import numpy as np

import nljax as nl


def test_a_gpu_sums_nests_without_scatter(emulate_gpu):
    rng = np.random.default_rng(0)
    index = rng.permutation(np.repeat(np.arange(7), [9, 1, 2, 3, 4, 1, 16]))
    nests, values = nl.Nests.of(index), jax.numpy.asarray(rng.normal(size=(2, len(index))))
    emulate_gpu()
    traced = jax.jit(lambda x: (nests.sum(x), nests.max(x))).trace(values)
    assert "scatter" not in str(traced.jaxpr)
    sums, maxima = traced.lower().compile()(values)
    members = [np.asarray(values)[:, index == nest] for nest in range(7)]
    np.testing.assert_allclose(sums.T, [x.sum(1) for x in members])
    np.testing.assert_array_equal(maxima.T, [x.max(1) for x in members])
