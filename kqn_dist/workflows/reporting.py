"""`kqn-dist report` and `kqn-dist trace`."""

import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kqn_dist.analysis import figures, tracing
from kqn_dist.core.errors import InputError, KqnError
from kqn_dist.data.reading import lookups
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.threads import Spread
from kqn_dist.scoring.writing import csv_bytes
from kqn_dist.storage.locations import Location, parquet_bytes
from kqn_dist.storage.manifests import to_json
from kqn_dist.storage.publishing import Format
from kqn_dist.workflows.context import Context
from kqn_dist.workflows.models import Named, find_model, listed_skills

if TYPE_CHECKING:
    from kqn_dist.analysis.study import Choices

REPORT = Format("report", 1)
PAGE = "report.html"
RAY_SECONDS = 120
"""Less work than this on one core is done in this process sooner than Ray would help."""


@dataclass(frozen=True)
class Request:
    model: str | None
    compare: Sequence[str]
    tune_run: str | None
    out: str
    choices: Choices
    true_clusters: str | None = None
    skill_names: str | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class ReportManifest:
    models: list[str]
    choices: Choices


@dataclass(frozen=True)
class ReportResult:
    clusters: dict[str, int]  # by skill id
    excluded: dict[str, str]  # the reason, by skill id
    ari: float | None
    stability: dict[int, float]
    linkages: Sequence[object]  # these three hold the rows of the tables of the same names
    comparisons: Sequence[object]
    mantel: Sequence[object]
    page: str
    run_id: str | None
    distance: str
    verdicts: dict[int, str]  # by cluster
    pairs: int | None  # how many replicate, if the model can be judged
    halves_agreement: float | None
    models: dict[str, str]  # what the page calls each model


@dataclass(frozen=True)
class TraceResult:
    out: str
    attempts: int
    skills: int


def report(request: Request, context: Context) -> ReportResult:
    from kqn_dist.analysis import naming, page, study, tables
    from kqn_dist.analysis.layout import Layout
    from kqn_dist.analysis.report_figures import report_figures
    from kqn_dist.tracking import runs
    from kqn_dist.tracking.store import Store

    out, choices = Location.of(request.out), request.choices
    REPORT.check_target(out, request.overwrite)
    names = [*filter(None, [request.model]), *request.compare]
    asked = len(names)
    if request.tune_run:
        names += runs.best_trial_models(Store(), request.tune_run)
    if not (request.model or request.tune_run):
        raise InputError("Name a model with --model, or a search with --tune-run.")
    found = [find_model(name) for name in names]
    models = [named.model for named in found]
    if request.skill_names:
        given = lookups.skill_names(request.skill_names, None, set(models[0].skill_ids))
        labels = [
            given.get(skill, old)
            for skill, old in zip(models[0].skill_ids, models[0].skill_names, strict=True)
        ]
        models[0] = replace(models[0], skill_names=labels)
    subjects = [  # tables know a model by its name, so one that is given twice needs two
        study.Subject.of(name + f" ({place + 1})" * (name in names[:place]), model, choices.min_responses)
        for place, (name, model) in enumerate(zip(names, models, strict=True))
    ]
    truth = lookups.true_clusters(request.true_clusters) if request.true_clusters else None
    study.check(subjects, choices, truth)

    context.require_shared(out, "--out")
    spread: Spread = map
    # Each task at 10,000 skills holds about 2 GB, so one machine takes those one at a time.
    if context.address is not None or (
        study.effort(subjects, choices) > RAY_SECONDS and len(subjects[0].usable) < 5000
    ):
        context.connect()
        from kqn_dist.cluster.tasks import spread
    context.progress.stage("Clustering and comparing")
    done = study.study(subjects, choices, truth, spread)
    context.progress.stage("Drawing")
    frames, layout = tables.tables(done), Layout.of(done)
    drawn = report_figures(layout, done.choices.distance)
    identities = naming.identify(
        [
            naming.Source(name, named.uri, named.model, rank if rank > 0 else None, *_registered(named))
            for rank, (name, named) in enumerate(zip(names, found, strict=True), 1 - asked)
        ]
    )
    with REPORT.drafting(out, request.overwrite) as transaction:
        transaction.require_replaceable()
        draft, _ = transaction.open(uuid.uuid4().hex)
        (draft / PAGE).write(page.render(done, identities, layout, frames, list(drawn)).encode())
        for name, figure in drawn.items():
            figures.save_figure(figure, draft / name)
        for name, frame in frames.items():
            (draft / f"{name}.parquet").write(parquet_bytes(frame.to_arrow()))
            (draft / f"{name}.csv").write(csv_bytes(frame))
        manifest = ReportManifest([named.uri for named in found], done.choices)
        files = transaction.commit(draft, to_json(manifest))["files"]

    if run_id := found[0].run_id:
        context.progress.stage("Logging to MLflow")
        with tempfile.TemporaryDirectory() as scratch:
            for name in files:
                (Location.of(scratch) / name).write((out / name).read_buffer())
            try:
                runs.log_folder(Store(), run_id, Path(scratch), "report")
            except KqnError as error:
                context.progress.note(f"{error} The report in {out.shown} is whole, but MLflow has no copy.")
    return ReportResult(
        clusters=dict(zip(subjects[0].ids, done.labels.tolist(), strict=True)),
        excluded=subjects[0].excluded,
        ari=done.ari,
        stability=done.stability,
        linkages=done.linkages,
        comparisons=done.comparisons,
        mantel=done.mantel,
        page=(out / PAGE).shown,
        run_id=run_id,
        distance=done.choices.distance,
        verdicts=done.verdicts,
        pairs=len(done.replication.pairs) if done.replication else None,
        halves_agreement=done.replication.agreement if done.replication else None,
        models={subject.name: identity.title for subject, identity in zip(subjects, identities, strict=True)},
    )


def _registered(named: Named) -> tuple[str | None, str | None]:
    """The date of a registered model's version, and the inputs that it was trained on."""
    from kqn_dist.tracking import registry
    from kqn_dist.tracking.store import Store

    name, _, number = named.uri.removeprefix("models:/").rpartition("/")
    if named.uri.startswith("models:/") and name:
        for version in registry.versions(Store(), name):
            if str(version.version) == number:
                return version.created[:10], version.inputs
    return None, None


def trace(
    inputs: Sequence[str],
    options: ReadOptions,
    model: str,
    student: str,
    out: str,
    skills: Sequence[str] | None,
    context: Context,
) -> TraceResult:
    if not out.lower().endswith((".png", ".svg")):
        raise InputError(f"--out must end in .png or .svg, which {out} does not.")
    saved = find_model(model).model
    dataset = context.dataset(inputs, options)
    context.progress.stage("Drawing")
    traced = tracing.trace_of(saved, dataset, student, listed_skills(skills, saved, options.encoding))
    figures.save_figure(figures.trace_figure(traced, out.lower().endswith(".png")), Location.of(out))
    return TraceResult(out, len(traced.correct), len(traced.skills))
