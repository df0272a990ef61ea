"""Logging, registering and fetching models."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import mlflow
from mlflow.entities import Run, RunData
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository
from mlflow.store.artifact.utils.models import get_model_name_and_version
from mlflow.utils.mlflow_tags import MLFLOW_MODEL_VERSIONS

from kqn_dist.core.errors import InputError
from kqn_dist.model.saved import HEADER, SavedModel
from kqn_dist.storage.locations import Location
from kqn_dist.tracking.store import UI_MODE, Store

CHAMPION = "champion"
TRIAL_MODEL = "kqn"  # the artifact folder of a trial's own model
_FETCH_SECONDS = 20
_DESCRIPTION = (
    "A Knowledge Query Network from kqn-dist. From a student's answers, it predicts the chance of a correct "
    f"answer on each skill. The version in use has the alias `{CHAMPION}`."
)


Found = tuple[SavedModel, str, str | None]


@dataclass(frozen=True)
class Registration:
    name: str
    version: int
    champion: bool


def split_version(uri: str) -> tuple[str, int] | None:
    """The name and number in `models:/NAME/VERSION`."""
    found = re.fullmatch(r"models:/(.+)/(\d+)", uri)
    return (found[1], int(found[2])) if found else None


def model_label(uri: str) -> str:
    """A short name for a model's URI or folder, such as "kqn v2"."""
    if registered := split_version(uri):
        return "{} v{}".format(*registered)
    return uri if uri.startswith("runs:") else uri.rpartition("/")[2]


def version_link(name: str, number: int) -> str:
    """Markdown for a run's description, which leads to a version's page in the UI."""
    text = re.sub(r"[^\w .-]", lambda found: f"&#{ord(found[0])};", name)
    return f"[{text} v{number}](#/models/{quote(name, safe='')}/versions/{number}?{UI_MODE})"


def logged_model_id(store: Store, uri: str) -> str | None:
    """The logged model behind a URI with no alias in it, if this store still has one."""
    try:
        if registered := split_version(uri):
            run_id = store.client.get_model_version(registered[0], str(registered[1])).run_id
            return _ready_model(store, store.client.get_run(run_id)) if run_id else None
        if uri.startswith("models:/m-"):
            return str(store.client.get_logged_model(uri.removeprefix("models:/")).model_id)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
            raise
    return None


def fetch(store: Store, uri: str) -> Found:
    """The model behind a `models:/` or `runs:/` URI, its URI with no alias in it, and its run."""
    if store.is_missing:
        raise InputError(
            f"No model {uri}: {store.shown} has no MLflow store. "
            "Run kqn-dist tune first, or set KQN_DIST_HOME or MLFLOW_TRACKING_URI."
        )
    try:
        return store.with_retries(lambda: _fetch(store, uri), _FETCH_SECONDS)
    except (MlflowException, OSError) as error:
        raise InputError(f"No model {uri} in {store.shown}: {str(error).splitlines()[0]}") from None


def run_data(store: Store, run_id: str | None) -> RunData:
    """A run's parameters, metrics and tags. A model may have no run, or outlive it."""
    try:
        if run_id:
            return store.client.get_run(run_id).data
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    return RunData()


def training_fingerprint(store: Store, run_id: str | None) -> str | None:
    params: dict[str, str] = store.with_retries(lambda: run_data(store, run_id), _FETCH_SECONDS).params
    return params.get("fingerprint")


def _locate(store: Store, uri: str) -> tuple[str, str, str | None]:
    """Where the model's files are, its URI with no alias in it, and its run."""
    client = store.client
    if RunsArtifactRepository.is_runs_uri(uri):
        run_id, path = RunsArtifactRepository.parse_runs_uri(uri)
        return f"{client.get_run(run_id).info.artifact_uri}/{path or TRIAL_MODEL}", uri, run_id
    name, *number = get_model_name_and_version(client, uri)
    if number:
        entry = client.get_model_version(name, *number)
        source = client.get_model_version_download_uri(name, entry.version)
        return f"{source}/artifacts/kqn", f"models:/{name}/{entry.version}", entry.run_id
    if not name.startswith("m-"):
        raise InputError(
            f"{uri} is no model URI. Write models:/NAME@ALIAS, models:/NAME/VERSION or models:/m-ID."
        )
    model = client.get_logged_model(name)
    return f"{model.artifact_location}/artifacts/kqn", uri, model.source_run_id


def _fetch(store: Store, uri: str) -> Found:
    source, uri, run_id = _locate(store, uri)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Location.of(
            mlflow.artifacts.download_artifacts(
                source, dst_path=scratch, tracking_uri=store.uri, registry_uri=store.registry_uri
            )
        )
        if not (folder / HEADER).is_file():
            raise InputError(f"{uri} is not a kqn-dist model, or its files are gone.")
        return SavedModel.load(folder, uri), uri, run_id


def publish(
    store: Store, run_id: str, model: SavedModel, name: str, promote: bool, tags: Mapping[str, str] = {}
) -> tuple[str, Registration]:
    """Log and register a search's model, once however often this is called. Gives its URI too.

    `tags` tell the version from others in the registry's list.
    """
    return store.with_retries(lambda: _publish(store, run_id, model, name, promote, tags))


def _ready_model(store: Store, run: Run) -> str | None:
    info = run.info
    logged = store.client.search_logged_models([info.experiment_id], f"source_run_id = '{info.run_id}'")
    return next((entry.model_id for entry in logged if entry.status == "READY"), None)


def _publish(
    store: Store, run_id: str, model: SavedModel, name: str, promote: bool, tags: Mapping[str, str]
) -> tuple[str, Registration]:
    client = store.client
    run = client.get_run(run_id)
    model_id = _ready_model(store, run) or _log(store, run, model, name)
    uri = f"models:/{model_id}"
    try:
        client.create_registered_model(name, description=_DESCRIPTION)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    versions = list(client.search_model_versions(f"run_id = '{run_id}'"))
    if (entry := next((v for v in versions if v.name == name), None)) is None:
        source = client.get_logged_model(model_id).artifact_location
        data = {"data": run.data.tags["kqn.inputs"]} if "kqn.inputs" in run.data.tags else {}
        versions.append(
            entry := client.create_model_version(name, source, run_id, {**tags, **data}, model_id=model_id)
        )
    # The UI calls a logged model "Not registered" unless it has this tag.
    listed = [{"name": v.name, "version": int(v.version)} for v in versions]
    client.set_logged_model_tags(model_id, {MLFLOW_MODEL_VERSIONS: json.dumps(listed)})
    holder = client.get_registered_model(name).aliases.get(CHAMPION)
    if holder is None or promote:
        client.set_registered_model_alias(name, CHAMPION, holder := entry.version)
    return uri, Registration(name, int(entry.version), str(holder) == str(entry.version))


def _log(store: Store, run: Run, model: SavedModel, name: str) -> str:
    import pandas as pd

    from kqn_dist.tracking.signature import signature  # which imports all that serves a model

    run_id, search = run.info.run_id, run.data.tags.get("kqn.search")
    name = (f"{name}-{search}" if search else name).replace(".", "_")  # MLflow refuses dots here
    example = pd.DataFrame({"student_id": "example", "skill_id": model.skill_ids[0], "correct": [0, 1, 1]})
    with tempfile.TemporaryDirectory() as scratch:
        model.save(Location.of(scratch) / "kqn")
        mlflow.pyfunc.save_model(
            f"{scratch}/model",
            python_model=str(Path(__file__).with_name("pyfunc.py")),
            artifacts={"kqn": f"{scratch}/kqn"},
            signature=signature(),
            input_example=example,
            pip_requirements=[
                f"{package}=={version(package).split('+')[0]}" for package in ("kqn-dist", "mlflow", "torch")
            ],
        )
        params = {key: str(value) for key, value in model.settings.items()}
        logged = store.client.create_logged_model(run.info.experiment_id, name, run_id, params=params)
        store.client.log_model_artifacts(logged.model_id, f"{scratch}/model")
    store.client.log_outputs(run_id, [mlflow.entities.LoggedModelOutput(logged.model_id, 0)])
    store.client.finalize_logged_model(logged.model_id, "READY")
    return str(logged.model_id)
