"""Settings for the whole suite."""

import atexit
import gc
import os
import tempfile

import jax
import pytest

# The tests are small, and compile more quickly with little optimisation.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=1"
os.environ["MPLBACKEND"] = "Agg"
jax.config.update("jax_num_cpu_devices", 4)

# The workers of one run share what they compile.
_cache = tempfile.TemporaryDirectory()
atexit.register(_cache.cleanup)
_folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
jax.config.update("jax_compilation_cache_dir", _folder)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
gc.set_threshold(200_000)  # tracing makes many objects, and few cycles


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    """Compiled programs add up to gigabytes, and to more mappings than Linux allows a process."""
    yield
    if len(jax.devices("cpu")[0].client.live_executables()) > 1500:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX builds a program."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
