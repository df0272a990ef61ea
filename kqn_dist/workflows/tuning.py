"""`kqn-dist tune`: search the grid, refit the winner, measure it and register it.

This module reads the logs and refuses what is wrong. It leaves PyTorch to load while Ray starts.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kqn_dist.core.errors import InputError
from kqn_dist.core.settings import ARCHITECTURE, Settings
from kqn_dist.data import simulation, splitting
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.moments import to_text
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.storage.locations import Location
from kqn_dist.tracking.store import Store
from kqn_dist.workflows.context import Context
from kqn_dist.workflows.searches import Search, Subject
from kqn_dist.workflows.side_thread import side_thread
from kqn_dist.workflows.spec import Spec
from kqn_dist.workflows.training_checks import check_answers, training_skills

if TYPE_CHECKING:
    from kqn_dist.model.saved import SavedModel
    from kqn_dist.workflows.promotion import Policy

DEMO_STUDENTS = 2000


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    test: Sequence[str]
    options: ReadOptions
    spec: Spec
    workers: int = 1
    cpus: int | None = None
    gpus: float | None = None
    name: str | None = None
    resume: bool = False
    init: str | None = None
    dkt: bool = False
    register: str | None = None
    promote: Policy = "never"
    checkpoint_seconds: float = 30.0
    test_since: int | None = None

    @property
    def model_name(self) -> str:
        return self.register or ("kqn" if self.inputs else "kqn-demo")


def tune(request: Request, context: Context) -> dict[str, Any]:
    request.spec.points()
    if request.register:
        from kqn_dist.tracking.registry import check_name

        check_name(request.register, "--register")
    store = Store()
    init = _init_model(request.init, store) if request.init else None
    spec = _fit_to(init, request.spec) if init else request.spec
    dataset, test, unknown = _read(request, init.skill_ids if init else [], context)
    subject = Subject(dataset, test, spec, request.dkt, init.digest if init else None)
    search = Search.find(subject, request.name, request.resume)
    subject = subject.with_grid_of(search.record.identity.spec)
    for notice in (regrouped := _regrouping_notices(search, dataset)):
        context.progress.note(notice)
    with side_thread() as side:
        if not search.is_finished and request.promote != "if better":  # which may yet be refused
            imported = side.submit(import_module, "kqn_dist.workflows.search_running")
            if store.database is not None:  # a new one takes a second. The search's log reports any error
                side.submit(lambda: store.experiment)
            context.connect()
            imported.result()
        from kqn_dist.workflows.cautions import cautions
        from kqn_dist.workflows.search_running import complete

        result = complete(search, subject, init, store, request, context, side)
    notices = [*dataset.summary.notices, *(test.summary.notices if test else ()), *regrouped]
    students, shown = sum(dataset.count("students", "valid")), result.as_dict()
    if test is not None:
        since = None if request.test_since is None else to_text(request.test_since)
        shown |= {"test_since": since, "test_unknown_skill_responses": unknown}
    return shown | {
        "valid_students": students,
        "cautions": cautions(result, students),
        "notices": list(dict.fromkeys(notices)),
    }


def _init_model(name: str, store: Store) -> SavedModel:
    from kqn_dist.workflows.comparing import with_provenance
    from kqn_dist.workflows.models import find_model

    return with_provenance(find_model(name), store).model


def _read(request: Request, known: list[str], context: Context) -> tuple[Dataset, Dataset | None, int | None]:
    """The training data. If there is one, the test set and how many of its responses have unknown skills."""
    dataset = context.dataset(request.inputs, request.options) if request.inputs else _demo(context)
    if request.test_since is not None:
        latest = splitting.latest(dataset, request.test_since, "--test-since")
        earlier = splitting.earlier(latest)
        return earlier, latest, latest.unknown_responses(training_skills(earlier, known))
    skills = training_skills(dataset, known)
    if not request.test:
        return dataset, None, None
    test = context.dataset(request.test, replace(request.options, skill_names=None))
    unknown = test.unknown_responses(skills)
    check_answers(test, "--test")
    return dataset, test, unknown


def _regrouping_notices(search: Search, dataset: Dataset) -> list[str]:
    summary = dataset.summary
    if search.record.identity.dataset == dataset.fingerprint or summary.blocks == summary.attempts:
        return []
    return [
        f"Release 0.1.0 began {search.folder.name}, and let answers given together predict each other. "
        "This log has such answers, so the AUCs of that release's trials may be inflated. Start a new search."
    ]


def _demo(context: Context) -> Dataset:
    with tempfile.TemporaryDirectory() as scratch:
        file = Location.of(scratch) / "simulated.parquet"
        simulation.write(simulation.simulate(DEMO_STUDENTS), file)
        return context.dataset([str(file)], ReadOptions())


def _fit_to(init: SavedModel, spec: Spec) -> Spec:
    shape = {key: [getattr(Settings.from_stored(init.settings), key)] for key in ARCHITECTURE}
    for key, values in shape.items():
        if spec.axes.get(key, values) != values:
            raise InputError(f"The --init model has {key}={values[0]}, which training cannot change.")
    return replace(spec, axes=spec.axes | shape)
