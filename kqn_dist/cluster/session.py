"""Joining a Ray cluster, or starting a private one that stays on this machine."""

import gc
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import psutil

from kqn_dist.core.errors import InputError

LOCAL = "local"

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # more often takes CPU from the workers
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C should stop the command, not end the search early
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # trials keep their own checkpoints
}


def private_environment(home: Path, real_home: Path) -> dict[str, str]:
    """The environment of a local cluster that makes no call out and listens on loopback only.

    Ray asks cloud metadata addresses who its provider is, even with usage statistics off, unless
    ~/ray_bootstrap_config.yaml exists. So it gets a `home` of its own with that file. Links to the
    user's dot-files keep cloud credentials, caches and user packages within the workers' reach.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for entry in real_home.glob(".*"):
        if entry.name != ".ray":
            (home / entry.name).symlink_to(entry)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray binds the LAN address
        "RAY_AUTH_MODE": "token",  # loopback is open to the machine's other users
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # seconds of imports a trial, and no node to drain
        "RAY_enable_worker_prestart": "0",  # workers that lack our setup hook would never be used
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",  # there is no dashboard to show them
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def is_private(address: str | None) -> bool:
    return address in (None, LOCAL)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Be a Ray driver for the length of the block."""
    with _environment(_ALWAYS), _private() if is_private(address) else _joined(str(address)):
        yield


def _init(address: str, **options: Any) -> None:
    """`ray.init`, but SIGTERM stays the caller's. Ray's handler exits without a word."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING, **options)
    except SystemExit:  # from that handler, while Ray was starting
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _private() -> Iterator[None]:
    real_home, threshold = Path.home(), gc.get_threshold()

    def set_up_worker() -> None:  # which imports as much as this process, and gains as much by it
        gc.set_threshold(*threshold)

    with (
        tempfile.TemporaryDirectory(prefix="kqn-dist-") as home,
        # At Ray's own niceness for workers, any other busy program would all but stop them.
        _environment(private_environment(Path(home), real_home) | {"RAY_worker_niceness": "0"}),
    ):
        import ray

        resource_tracker.ensure_running()  # or it would start among Ray's processes, and be killed with them
        others = set(psutil.Process().children(recursive=True))
        try:
            hook = {"worker_process_setup_hook": set_up_worker}
            _init(LOCAL, include_dashboard=False, object_store_memory=2**28, runtime_env=hook)
            os.environ["HOME"] = str(real_home)  # Ray's processes have theirs now
            yield
        finally:
            started = [child for child in psutil.Process().children(recursive=True) if child not in others]
            _kill(started, "monitor.py")  # asked to end after the GCS, it would hang for a second
            ray.shutdown()
            _kill(started)  # a busy worker outlives its node for a while


def _kill(processes: list[psutil.Process], script: str | None = None) -> None:
    """End all of these processes, or those that run `script`."""
    for process in processes:
        with suppress(psutil.Error):
            if script is None or script in map(os.path.basename, process.cmdline()):
                process.kill()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import socket

    import ray
    from ray.exceptions import AuthenticationError

    host, _, port = address.rpartition(":")
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _init(address)
    except AuthenticationError:
        raise InputError(f"The Ray cluster at {address} needs its token in RAY_AUTH_TOKEN.") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot join a Ray cluster at {address} ({str(error).splitlines()[0]}). "
            "--address takes auto, HOST:PORT or the dashboard's http(s) URL."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
