import gc
import os

import jaxtyping
import matplotlib
import pytest
from hypothesis import settings

# The tests spend their time compiling, not running. An empty XLA_FLAGS keeps XLA's defaults.
XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
os.environ.setdefault("NLJAX_OPTIMIZE", "0")  # Importing the benchmarks would set it to 1.
gc.set_threshold(200_000, 20)  # Tracing makes many objects, and little garbage.
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def make_typecheck_decorator(typechecker, jaxtyped=jaxtyping.jaxtyped):
    """An inner function would get a new checker at every call of the outer one, and the backend's
    rules run for every traced operation. Checking those made tracing three times as slow."""

    def decorate_function(function):
        is_costly = "<locals>" in function.__qualname__ or "._backend." in function.__module__
        return function if is_costly else jaxtyped(function, typechecker=typechecker)

    return decorate_function


jaxtyping.jaxtyped = make_typecheck_decorator


@pytest.fixture(autouse=True, scope="session")
def compilation_cache(tmp_path_factory):
    """One new cache directory for all workers, so that the user's is not modified."""
    directory = tmp_path_factory.getbasetemp()
    directory = (
        directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory
    ) / "compiled"
    os.environ["NLJAX_CACHE"] = str(directory)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(scope="session")
def paper():
    import nljax as nl

    return nl.examples.two_by_two()


@pytest.fixture(scope="session")
def uneven():
    """Nests of three, one, four and one targets, in no order."""
    import nljax as nl

    model, coverage = nl.examples.random_instance([3, 1, 4, 1], seed=3)
    nests = [2, 0, 2, 1, 0, 2, 0, 2, 3]
    return nl.NestedLogit(model.w, model.c, model.gamma, nests).normalized(), coverage


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles from now on."""
    import jax

    def record_compilation(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    names = []
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.fixture
def emulate_gpu(monkeypatch):
    """After a call, nljax uses its GPU code paths and sizes, although it runs on the CPU."""
    from nljax._backend import device

    return lambda: monkeypatch.setattr(device, "get_platform", lambda: "gpu")


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of one chunk, so that a few thousand runs make a deep tree of merges."""
    monkeypatch.setattr("nljax.montecarlo.trial.MAX_CHUNKS", 1)
    monkeypatch.setattr("nljax.studies.experiment.MAX_CHUNKS", 1)
