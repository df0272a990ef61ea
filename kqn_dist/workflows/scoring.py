"""`kqn-dist score`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import xxhash

from kqn_dist.core.clock import now_ms
from kqn_dist.core.errors import InputError
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.moments import to_text
from kqn_dist.data.reading import lookups
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.scoring.earlier import Earlier
from kqn_dist.scoring.job import Job, origin_of
from kqn_dist.scoring.night import Night, content_digest
from kqn_dist.scoring.options import ScoreOptions
from kqn_dist.scoring.results import SCORES, Counts, Manifest, Origin
from kqn_dist.storage.locations import Location
from kqn_dist.storage.manifests import to_json
from kqn_dist.storage.publishing import MANIFEST, Json, Transaction
from kqn_dist.tracking.deferred import log_or_defer
from kqn_dist.tracking.models import model_label
from kqn_dist.tracking.runs import JobDetails
from kqn_dist.tracking.store import Store
from kqn_dist.workflows.context import Context
from kqn_dist.workflows.lineage import dataset_record
from kqn_dist.workflows.models import find_model, listed_skills
from kqn_dist.workflows.spreading import map_shards, require_gpus


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    reading: ReadOptions
    model: str
    out: str
    options: ScoreOptions = ScoreOptions()  # noqa: RUF009
    earlier: str | None = None
    overwrite: bool = False
    groups: str | None = None
    gpus: float = 0.0  # for each worker


@dataclass(frozen=True)
class Measures:
    """What MLflow gets of a run, beside its counts."""

    auc: float | None
    unknown_skill_share: float
    shards: int
    resumed_shards: int
    seconds: float
    responses_per_second: float


@dataclass(frozen=True)
class ScoreResult:
    counts: Counts
    measures: Measures
    model: str
    out: str
    tables: list[str]
    unknown_skills: list[str]
    repeated: bool  # the result was there already, and is left as it was
    notices: list[str]
    run_id: str | None  # None until MLflow has the run

    def shown(self) -> Json:
        """What `score --json` prints."""
        rest = to_json(self)
        return {**rest.pop("counts"), **rest.pop("measures"), **rest}


def score(request: Request, context: Context) -> ScoreResult:
    started = now_ms()
    out, encoding = Location.of(request.out), request.reading.encoding
    source = Location.of(request.earlier) if request.earlier else None
    SCORES.check_target(out, request.overwrite)
    require_gpus(context, request.gpus)
    store, named = Store(), find_model(request.model)
    options = replace(
        request.options,
        skills=listed_skills(request.options.skills, named.model, encoding),
        candidates=listed_skills(request.options.candidates, named.model, encoding),
        groups=lookups.groups(request.groups, encoding) if request.groups else None,
    )
    context.require_shared(out, "--out")
    if source is not None:
        context.require_shared(source, "--from")

    earlier = _open_earlier(source, out)
    dataset, content = _read(request, earlier, context)
    if earlier is None:  # refuse what can be refused before `out` is made
        Job(Night.of(dataset, content, None, None), content, named.model, options, out).check()

    with SCORES.drafting(out, request.overwrite) as transaction:
        if source == out and (transaction.current or {}).get("id") != (earlier and earlier.manifest.id):
            earlier = _open_earlier(source, out)  # another run's result has just come into place
            dataset, content = _read(request, earlier, context)
        origin = origin_of(dataset, content, named.model, options, earlier)
        if repeated := _result_of(origin, transaction, source == out):
            manifest, resumed, seconds = repeated, repeated.shards, 0.0
        else:
            transaction.require_replaceable()
            night = Night.of(dataset, content, earlier, options.restarts)
            job = Job(night, content, named.model, options, out)
            job.check()
            manifest, resumed, seconds = _run(job, named.uri, transaction, request.gpus, context)
        written = int((out / MANIFEST).info().mtime_ns) // 10**6

    counts = manifest.counts
    share = counts.unknown_skill_responses / max(counts.responses, 1)
    speed = counts.responses / seconds if seconds else 0.0
    measures = Measures(manifest.auc, share, manifest.shards, resumed, seconds, speed)
    metrics = to_json(counts) | to_json(measures)
    if repeated:  # the run is logged if it has not been, and its own timings stand if it has
        metrics = {
            k: v for k, v in metrics.items() if k not in ("resumed_shards", "seconds", "responses_per_second")
        }
    params = {
        "model": manifest.model,
        "model_digest": manifest.model_digest,
        "fingerprint": dataset.fingerprint,
        "incremental": manifest.origin.earlier is not None,
    }
    context.progress.stage("Logging to MLflow")
    key = xxhash.xxh3_128_hexdigest(f"{manifest.id} {out} {written}".encode())
    data, day = dataset_record(request.inputs, dataset, "scoring"), to_text(written // 1000).split()[0]
    name = f"score {day} {data.name}, {model_label(manifest.model)}"
    details = JobDetails(name, started, (data,), manifest.model)
    run_id, warnings = log_or_defer(store, key, "score", params, metrics, written, details)

    notices = [f"{out.shown} already holds the result of this very run, and is left as it is."] * bool(
        repeated
    )
    notices += [*manifest.notices, *_unknown_skills(manifest), *warnings]
    for notice in notices:
        context.progress.note(notice)
    tables = sorted({name.split("/")[0] for name in manifest.sizes} - {"history"})
    return ScoreResult(
        counts,
        measures,
        manifest.model,
        out.shown,
        tables,
        manifest.unknown_skills,
        bool(repeated),
        notices,
        run_id,
    )


def _open_earlier(source: Location | None, out: Location) -> Earlier | None:
    """None on a first night, when `source` is `out` and still empty."""
    earlier = None if source is None else Earlier.open(source)
    if earlier is None and source is not None and source != out:
        raise InputError(f"{source.shown} (--from) holds no finished score result.")
    return earlier


def _read(request: Request, earlier: Earlier | None, context: Context) -> tuple[Dataset, str]:
    """The input, read as the history was, and the digest of its content."""
    reading = request.reading if earlier is None else request.reading.following(earlier.reading)
    dataset = context.dataset(request.inputs, reading)
    if request.earlier and not dataset.summary.has_student_ids:
        raise InputError("--from needs student ids to carry students on, and a three-line file has none.")
    return dataset, content_digest(dataset)


def _result_of(origin: Origin, transaction: Transaction, in_place: bool) -> Manifest | None:
    """The manifest in the target folder, if this run would only repeat the one that wrote it."""
    if transaction.current is None or transaction.current["format"] != SCORES.version:
        return None
    try:
        manifest = Manifest.of(transaction.current, transaction.out)
    except InputError:
        return None
    if in_place:  # the night before is gone, so this one could not be scored again
        return manifest if manifest.origin.request == origin.request else None
    return manifest if manifest.origin == origin and manifest.is_intact(transaction.out) else None


def _run(
    job: Job, model_uri: str, transaction: Transaction, gpus: float, context: Context
) -> tuple[Manifest, int, float]:
    """Score and publish. Gives the manifest, how many shards an interrupted run had done, and the seconds."""
    draft, scratch = transaction.open(job.key)
    missing = job.missing(draft, scratch)
    effort = job.effort * len(missing) / job.shards
    done = map_shards(
        lambda job, shard: job.score_shard(draft, scratch, shard),
        job,
        missing,
        job.shards,
        effort,
        gpus,
        context,
    )
    started = time.perf_counter()
    context.progress.stage("Scoring", len(missing))
    try:
        for _ in done:
            context.progress.advance()
        manifest = job.finish(draft, scratch, model_uri)
        transaction.commit(draft, to_json(manifest))
    except InputError:
        transaction.discard()
        raise
    return manifest, job.shards - len(missing), time.perf_counter() - started


def _unknown_skills(manifest: Manifest) -> list[str]:
    skills, counts = manifest.unknown_skills, manifest.counts
    if not counts.unknown_skill_responses:
        return []
    named = ", ".join(f"'{skill}'" for skill in skills[:5]) + f" and {len(skills) - 5:,} more" * (
        len(skills) > 5
    )
    return [
        f"{counts.unknown_skill_responses:,} of {counts.responses:,} responses are to skills that the model "
        f"has not seen: {named}. They change no score now, and stay in the history for a later model."
    ]
