"""A private Ray for tests and benchmarks, which keeps to the loopback interface."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def local_ray(workers: int) -> Iterator[str]:
    """Start Ray, connect this process to it, and yield its address."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads its settings when imported, so import it after this.")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        patch.dict(os.environ, PRIVATE, HOME=home),
    ):
        # Without this file, Ray asks the cloud metadata addresses who hosts it.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        import ray

        context = ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=workers,
            object_store_memory=200 << 20,
            logging_level="error",
            _temp_dir=home,
        )
        try:
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()
