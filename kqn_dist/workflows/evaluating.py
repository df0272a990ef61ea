"""`kqn-dist evaluate`."""

import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kqn_dist.core.clock import now_ms
from kqn_dist.core.errors import InputError
from kqn_dist.data import splitting
from kqn_dist.data.moments import to_text
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.scoring.measuring import Evaluation, Tallies
from kqn_dist.storage.locations import Location
from kqn_dist.storage.manifests import to_json
from kqn_dist.tracking import runs
from kqn_dist.tracking.models import model_label
from kqn_dist.tracking.store import Store
from kqn_dist.workflows.comparing import comparison, find_leak, with_provenance
from kqn_dist.workflows.context import Context
from kqn_dist.workflows.lineage import dataset_record
from kqn_dist.workflows.models import find_model
from kqn_dist.workflows.spreading import map_shards, require_gpus


def evaluate(
    inputs: Sequence[str],
    options: ReadOptions,
    model: str,
    context: Context,
    since: int | None = None,
    against: str | None = None,
    gpus: float = 0.0,
) -> dict[str, Any]:
    from kqn_dist.analysis.figures import calibration_figure, save_figure

    started = now_ms()
    store, named, other = Store(), find_model(model), None
    if against is not None:
        named, other = with_provenance(named, store), with_provenance(find_model(against), store)
    require_gpus(context, gpus)
    test = context.dataset(inputs, options)
    params, notices = {"model": named.uri, "fingerprint": test.fingerprint}, []
    if since is not None:
        test, params["since"] = splitting.latest(test, since, "--since"), to_text(since)
    unknown = test.unknown_responses(named.model.skill_ids)
    context.progress.stage("Looking for training answers")
    for each in filter(None, (named, other)):
        if leak := find_leak(each.model, test):
            notices.append(leak.explained(each.uri, "--since"))
    if notices and other is not None:
        raise InputError(" ".join(["--against cannot compare.", *notices]))
    for notice in notices:
        context.progress.note(notice)
    job = Evaluation(named.model, test, None if other is None else other.model)
    tallies = job.merged(_tallies(job, gpus, context))
    measures = job.measures(tallies)
    measures["unknown_skill_responses"] = unknown
    metrics = dict(measures)
    if other is not None:
        compared = comparison(named.model, other, tallies)
        measures["against"], params["against"] = to_json(compared), other.uri
        metrics |= compared.metrics()
    context.progress.stage("Logging to MLflow")
    data = dataset_record(inputs, test, "evaluation")
    models = " against ".join(model_label(each.uri) for each in (named, other) if each)
    details = runs.JobDetails(f"evaluate {models}, {data.name}", started, (data,), named.uri)
    run_id = runs.log_job(store, uuid.uuid4().hex, "evaluate", params, metrics, details=details)
    with tempfile.TemporaryDirectory() as scratch:
        save_figure(
            calibration_figure({"evaluated": measures["calibration"]}),
            Location.of(scratch) / "calibration.png",
        )
        (Location.of(scratch) / "measures.json").write_json(measures)
        runs.log_folder(store, run_id, Path(scratch), None)
    return measures | {"model": named.uri, "run_id": run_id, "since": params.get("since"), "notices": notices}


def _tallies(job: Evaluation, gpus: float, context: Context) -> Iterator[Tallies]:
    parts = map_shards(Evaluation.tally_shard, job, job.shards, len(job.shards), job.effort, gpus, context)
    context.progress.stage("Evaluating", len(job.shards))
    for part in parts:
        context.progress.advance()
        yield part
