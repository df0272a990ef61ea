"""Running a search that `tuning` has checked: its stages, its runs in MLflow, and registering its model."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from kqn_dist.cluster.session import is_private
from kqn_dist.core.errors import KqnError
from kqn_dist.data import splitting
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.overlap import shared_answers
from kqn_dist.model.saved import SavedModel
from kqn_dist.storage.locations import home
from kqn_dist.storage.locks import locked
from kqn_dist.storage.retries import without_waiting
from kqn_dist.tracking import models
from kqn_dist.tracking.search_log import SearchLog
from kqn_dist.tracking.store import Store, UnreachableError
from kqn_dist.training.trials import Outcome, Trial
from kqn_dist.workflows import search_logging
from kqn_dist.workflows.comparing import find_leak
from kqn_dist.workflows.context import Context
from kqn_dist.workflows.head_start import SMALL_RESPONSES, HeadStart
from kqn_dist.workflows.promotion import Challenge
from kqn_dist.workflows.search_results import Findings, SearchResult
from kqn_dist.workflows.searches import Search, Subject
from kqn_dist.workflows.training_data import TrainingData

if TYPE_CHECKING:
    from kqn_dist.workflows.tuning import Request

_CONFIRM_SECONDS = 5.0


def complete(
    search: Search,
    subject: Subject,
    init: SavedModel | None,
    store: Store,
    request: Request,
    context: Context,
    side: Executor,
) -> SearchResult:
    """Do what is left of a search, which may be nothing but to register its model."""
    data, test = TrainingData.of(subject.dataset, init), subject.test
    overlap = None if test is None else _overlap(data, test)
    challenge = Challenge(store, request.model_name, request.promote, test, overlap)
    if (result := search.result()) is None:
        challenge.check()
        result = _run(search, subject, data, challenge, request, context, side)
    else:
        result = _register_again(result, search, challenge, request)
    return replace(result, test_overlap=overlap)  # which a search that 0.1.0 finished lacks


def _overlap(data: TrainingData, test: Dataset) -> int:
    """How many test answers the new model learns. Those that it has from `--init` are an estimate."""
    inherited = find_leak(data.init, test) if data.init else None
    own = 0 if isinstance(test, splitting.Latest) else shared_answers(test, data.dataset)
    return max(own, inherited.responses if inherited else 0)


def _run(
    search: Search,
    subject: Subject,
    data: TrainingData,
    challenge: Challenge,
    request: Request,
    context: Context,
    side: Executor,
) -> SearchResult:
    progress, store, overlap = context.progress, challenge.store, challenge.overlap
    if overlap:
        progress.note(f"{overlap:,} of the test answers also stand in the training data.")
    if store.database is None:
        try:
            store.with_retries(lambda: store.experiment, 0)
        except UnreachableError as error:
            progress.note(f"{error} Training starts; its runs are logged when MLflow is back.")
    head_start = HeadStart(side, data, subject.test) if _is_light(subject, context) else None
    context.require_shared(home(), "KQN_DIST_HOME")
    context.connect()
    from kqn_dist.cluster.placement import Capacity
    from kqn_dist.workflows.search_stages import Stages

    progress.stage("Waiting for workers")
    trials = [data.trial(*planned) for point in search.trials() for planned in point]
    unfinished = sum(trial.outcome() is None for trial in trials)
    capacity = Capacity.obtain(max(unfinished, 1), request.workers, request.cpus, request.gpus)
    with locked(search.folder) as confirm:
        search = search.begin(subject)
        if (result := search.result()) is not None:  # another run finished it while this one waited
            return _register_again(result, search, challenge, request)
        run = search_logging.search_run(search, subject, request.name, request.inputs, request.test)
        with _closing(SearchLog(store, run), search, confirm) as log:
            note = _confirming(log.note, confirm)
            trained = Stages(
                search, subject, data, capacity, request.checkpoint_seconds, progress, note, head_start
            ).run()
            trained = replace(trained, findings=replace(trained.findings, test_overlap=overlap))
            confirm()
            trained.model.save(search.model_folder)
            progress.stage("Logging to MLflow")
            run_id = log.flush()
            search_logging.rank_trials(log, search, trained.findings)
            search_logging.attach_files(log, search, trained)
            progress.stage("Registering the model")
            result = _register(trained.findings, run_id, trained.model, challenge, confirm)
            search_logging.finish_log(log, result)
        confirm()
        search.finish(result)
        return result


def _is_light(subject: Subject, context: Context) -> bool:
    """Several refits are quicker side by side, and the driver of a shared cluster may have no core."""
    responses = sum(each.summary.responses for each in (subject.dataset, subject.test) if each is not None)
    return is_private(context.address) and subject.spec.repeats == 1 and responses <= SMALL_RESPONSES


def _register(
    findings: Findings, run_id: str, model: SavedModel, challenge: Challenge, confirm: Callable[[], None]
) -> SearchResult:
    verdict = challenge.judge(model, run_id)
    confirm()
    tags = search_logging.version_tags(findings)
    uri, registration = models.publish(challenge.store, run_id, model, challenge.name, verdict.promote, tags)
    return SearchResult(
        **{field.name: getattr(findings, field.name) for field in fields(Findings)},
        model=uri,
        run_id=run_id,
        registered=registration,
        against=verdict.against,
        not_compared=verdict.not_compared,
    )


def _register_again(
    result: SearchResult, search: Search, challenge: Challenge, request: Request
) -> SearchResult:
    """A finished search trains nothing more, but promoting and `--register` still act on its model."""
    challenge = replace(challenge, name=request.register or result.registered.name)
    if request.promote == "never" and challenge.name == result.registered.name:
        return result
    challenge.check()
    again = _register(result, result.run_id, SavedModel.load(search.model_folder), challenge, lambda: None)
    if again.against is None and again.not_compared is None:  # it is the champion: keep how that came about
        again = replace(again, against=result.against)
    search.finish(again)
    return again


def _confirming(
    note: Callable[[Trial, Outcome], None], confirm: Callable[[], None]
) -> Callable[[Trial, Outcome], None]:
    """`note`, which also ends the search within seconds once another run has taken its folder over."""
    confirmed = time.monotonic()

    def confirm_and_note(trial: Trial, outcome: Outcome) -> None:
        nonlocal confirmed
        if time.monotonic() - confirmed >= _CONFIRM_SECONDS:
            confirm()
            confirmed = time.monotonic()
        note(trial, outcome)

    return confirm_and_note


@contextmanager
def _closing(log: SearchLog, search: Search, confirm: Callable[[], None]) -> Iterator[SearchLog]:
    """If the block fails, end the search's runs in MLflow, unless a successor is carrying them on."""
    try:
        yield log
    except UnreachableError as error:
        raise KqnError(
            f"{error} The model and all metrics are safe in {search.folder.shown}. "
            "When it is back, run the same command with --resume to log them."
        ) from error
    except BaseException as error:
        log.stop()
        with suppress(KqnError, OSError), without_waiting():
            confirm()
            log.abandon("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
