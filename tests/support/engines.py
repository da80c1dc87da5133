"""Real Ray and Spark, each with room for three workers on loopback."""

import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.hosts import is_sealed


@contextlib.contextmanager
def _leaving_no_trace(**environment):
    assert is_sealed()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with mock.patch.dict(os.environ, environment), mock.patch.object(sys, "excepthook", sys.excepthook):
        yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@contextlib.contextmanager
def quiet_ray_home():
    """Without that file, Ray asks three clouds where it is running. Its sockets' paths must be short."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": home, "RAY_TMPDIR": home}


@contextlib.contextmanager
def ray_session():
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with quiet_ray_home() as home, _leaving_no_trace(**home, **settings):
        import ray

        ray.init("local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=300 << 20)
        try:
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def spark_session():
    with _leaving_no_trace(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost", PYSPARK_PYTHON=sys.executable):
        from pyspark.sql import SparkSession

        settings = {"spark.driver.bindAddress": "127.0.0.1", "spark.ui.enabled": "false"}
        with SparkSession.builder.master("local[3]").config(map=settings).getOrCreate() as session:
            yield session
