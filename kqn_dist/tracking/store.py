"""The tracking store: a server named by MLFLOW_TRACKING_URI, or SQLite under the home folder."""

import os
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LoggedModelInput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from kqn_dist.core.errors import InputError, redact
from kqn_dist.storage import retries
from kqn_dist.storage.locations import home
from kqn_dist.tracking.datasets import DatasetRecord

UI_MODE = "workflowType=machine_learning"  # in a link; without it, the UI shows its menus for language models
MAX_RUN_NAME = 250  # the width of MLflow's column, which PostgreSQL enforces


class UnreachableError(retries.OutageError):
    """MLflow did not answer in time."""


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def metrics_at(at: int, values: Mapping[str, Any], step: int = 0) -> list[Metric]:
    """The numbers among `values`, timed in milliseconds since 1970. Logging one again adds nothing."""
    return [Metric(k, float(v), at, step) for k, v in values.items() if isinstance(v, int | float)]


class Store:
    def __init__(self) -> None:
        server = os.environ.get("MLFLOW_TRACKING_URI")
        if not server and not home().is_local:
            raise InputError(
                "KQN_DIST_HOME is in an object store, where SQLite cannot live. Set MLFLOW_TRACKING_URI."
            )
        self.database = None if server else Path(home().path) / "mlflow.db"
        self.uri = server or f"sqlite:///{quote(str(self.database))}"
        registry = os.environ.get("MLFLOW_REGISTRY_URI")
        self.registry_uri = registry or self.uri
        self.shown = redact(server or home().shown) + (f" (registry: {redact(registry)})" if registry else "")
        self.artifacts = str(home() / "artifacts")
        self.is_served = is_server(self.uri)

    @property
    def is_missing(self) -> bool:
        """Whether there is nothing yet that could hold a model."""
        return self.registry_uri == self.uri and self.database is not None and not self.database.exists()

    @cached_property
    def client(self) -> MlflowClient:
        if self.database is None:
            return MlflowClient(self.uri, self.registry_uri)
        self.database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.database}.lock"):  # two first users would race on the migrations
            return MlflowClient(self.uri, self.registry_uri)

    @cached_property
    def experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "kqn-dist")
        if (found := self.client.get_experiment_by_name(name)) is None:
            artifacts = None if self.is_served else self.artifacts
            try:
                # The tag tells the UI that these are training runs, not traces of a language model.
                return self.client.create_experiment(
                    name, artifacts, {"mlflow.experimentKind": "custom_model_development"}
                )
            except MlflowException:
                if (found := self.client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage != "active":
            raise InputError(
                f"The MLflow experiment '{name}' is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME."
            )
        return str(found.experiment_id)

    def with_retries[T](self, action: Callable[[], T], seconds: float | None = None) -> T:
        """Run `action`, which must be safe to repeat, until MLflow answers or the time is up."""
        try:
            return retries.with_retries(action, self._is_outage, f"MLflow at {self.shown}", seconds)
        except retries.OutageError as error:
            raise UnreachableError(f"MLflow at {self.shown} does not answer.") from error
        except (MlflowException, OSError) as error:
            if _status(error) in (401, 403):
                raise InputError(
                    f"MLflow at {self.shown} refused the credentials. "
                    "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
                ) from None
            raise

    def _is_outage(self, error: BaseException) -> bool:
        cause = getattr(error.__cause__, "orig", None)  # MLflow wraps SQLAlchemy's wrapping of it
        if isinstance(cause, sqlite3.Error):
            return cause.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
        is_remote = self.database is None or self.registry_uri != self.uri
        return is_remote and isinstance(error, MlflowException | OSError) and _status(error) >= 500

    def run(self, key: str, name: str, tags: Mapping[str, str], started: int | None = None) -> str:
        """The id of the one run with this `key`, a text of our own making. It is created if need be."""
        found = self.client.search_runs([self.experiment], f"tags.`kqn.key` = '{key}'", max_results=1)
        run = (
            found[0]
            if found
            else self.client.create_run(
                self.experiment, started, {**tags, "kqn.key": key}, name[:MAX_RUN_NAME]
            )
        )
        return str(run.info.run_id)

    def log(
        self,
        run: str,
        params: Mapping[str, object] = {},
        metrics: Sequence[Metric] = (),
        tags: Mapping[str, str] = {},
    ) -> None:
        self.client.log_batch(
            run,
            list(metrics),
            [Param(name, redact(str(value))) for name, value in params.items()],
            [RunTag(name, redact(value)) for name, value in tags.items()],
        )

    def log_inputs(self, run: str, datasets: Sequence[DatasetRecord], model_id: str | None = None) -> None:
        if datasets or model_id:
            models = [LoggedModelInput(model_id)] if model_id else None
            self.client.log_inputs(run, [dataset.as_input() for dataset in datasets], models)


def _status(error: Exception) -> int:
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    response = getattr(error, "response", None)
    return 500 if response is None else int(response.status_code)
