"""What a search puts in MLflow beside its trials' curves."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import polars as pl

from kqn_dist.core.settings import ARCHITECTURE
from kqn_dist.model.saved import ITEMS, SKILLS, SavedModel
from kqn_dist.scoring.writing import csv_bytes
from kqn_dist.storage.locations import Location
from kqn_dist.tracking.models import TRIAL_MODEL, version_link
from kqn_dist.tracking.search_log import SearchLog, SearchRun, list_packages
from kqn_dist.workflows.lineage import dataset_record
from kqn_dist.workflows.search_results import Findings, SearchResult
from kqn_dist.workflows.searches import Search, Subject

if TYPE_CHECKING:
    from kqn_dist.workflows.search_stages import Trained


def search_run(
    search: Search, subject: Subject, name: str | None, inputs: Sequence[str], test_inputs: Sequence[str]
) -> SearchRun:
    """`name` is the one that the user gave the search, if any."""
    record, summary = search.record, subject.dataset.summary
    params = {key: getattr(summary, key) for key in ("layout", "students", "skills", "responses")}
    params |= {f"grid.{key}": ",".join(map(str, values)) for key, values in subject.spec.grid().items()}
    params |= {"repeats": subject.spec.repeats, "asha": subject.spec.asha}
    identity = record.identity
    names = {"fingerprint": identity.dataset, "test_fingerprint": identity.test, "init_digest": identity.init}
    params |= {key: value for key, value in names.items() if value}
    training = dataset_record(inputs, subject.dataset, "training")
    test = None if subject.test is None else dataset_record(test_inputs or inputs, subject.test, "testing")
    # A tag and no parameter, as a resumed search may name the same rows in another way.
    tags = {"kqn.inputs": training.name, "kqn.search": search.folder.name}
    name = name or f"tune {training.name}, {search.folder.name}"
    return SearchRun(record.id, name, record.started, params, tags, training, test, _labels(search, subject))


def _labels(search: Search, subject: Subject) -> dict[str, str]:
    trials = {folder.name: settings for point in search.trials() for folder, settings in point}
    keys = dict.fromkeys([*subject.spec.grid(), *ARCHITECTURE, "seed"])
    varied = [key for key in keys if len({getattr(settings, key) for settings in trials.values()}) > 1]
    return {
        name: " ".join(f"{key}={getattr(settings, key)}" for key in varied) or "KQN"
        for name, settings in trials.items()
    }


def warm_up() -> None:
    """Load what logging the winner needs, which can be done while the trials run."""
    import_module("kqn_dist.analysis.figures")
    list_packages()


def rank_trials(log: SearchLog, search: Search, findings: Findings) -> None:
    repeats = {point[0][0].name: [folder.name for folder, _ in point] for point in search.trials()}
    for rank, row in enumerate(findings.leaderboard, 1):
        if row.valid_auc is not None:
            for name in repeats[row.trial]:
                log.rank(name, rank, None if row.valid_auc_std is None else row.valid_auc)


def version_tags(findings: Findings) -> dict[str, str]:
    return {key: f"{auc:.4f}" for key, auc in _aucs(findings).items()}


def attach_files(log: SearchLog, search: Search, trained: Trained) -> None:
    from kqn_dist.analysis.figures import calibration_figure, save_figure

    for trial, result in trained.kept:
        if result.model is not None:
            log.attach(trial, partial(_save_trial_model, result.model))
    curves = {part: measures["calibration"] for part, measures in _measured(trained.findings).items()}

    def write(folder: Location) -> None:
        save_figure(calibration_figure(curves), folder / "calibration.png")
        (folder / "leaderboard.json").write_json(trained.findings.as_dict()["leaderboard"])
        (folder / SKILLS).write((search.model_folder / SKILLS).read())
        if len(trained.model.items):
            (folder / ITEMS).write((search.model_folder / ITEMS).read())
        for name, table in _previews(trained).items():
            (folder / f"{name}.csv").write(csv_bytes(table))

    log.attach(None, write)


def _previews(trained: Trained) -> dict[str, pl.DataFrame]:
    """Flat tables, as MLflow's UI shows CSV but neither lists nor a plain Parquet file."""
    model = trained.model
    skills = {
        "skill_id": model.skill_ids,
        "skill_name": model.skill_names,
        "responses": model.skill_responses,
    }
    vectors = {f"v{number}": values for number, values in enumerate(model.skill_vectors.T, 1)}
    rows = [
        {"rank": rank} | row | {"settings": " ".join(f"{k}={v}" for k, v in row["settings"].items())}
        for rank, row in enumerate(trained.findings.as_dict()["leaderboard"], 1)
    ]
    tables = {
        "skill_vectors": pl.DataFrame(skills | vectors),
        "leaderboard": pl.DataFrame(rows, infer_schema_length=None),
    }
    if len(model.items):
        tables["questions"] = pl.DataFrame(model.items).with_columns(pl.col("skill_ids").list.join("; "))
    return tables


def finish_log(log: SearchLog, findings: SearchResult) -> None:
    test = _test_name(findings)
    metrics = {
        f"{part}_{key}": value
        for part, measures in _measured(findings).items()
        for key, value in measures.items()
    }
    metrics |= {key: getattr(findings, key) for key in ("trials", "best_epoch", "valid_auc", "valid_auc_std")}
    metrics |= {f"{test}_auc": findings.test_auc, f"{test}_auc_std": findings.test_auc_std}
    metrics["test_overlap"] = findings.test_overlap
    metrics |= findings.against.metrics() if findings.against else {}
    for name, aucs in findings.baselines.items():
        prefix = f"baseline.{name.replace('+', '_')}"
        metrics |= {f"{prefix}.valid_auc": aucs["valid_auc"], f"{prefix}.{test}_auc": aucs.get("test_auc")}
    params = {f"best.{key}": value for key, value in findings.best.items()}
    log.finish(params, metrics, findings.model.removeprefix("models:/"), _description(log, findings))


def _description(log: SearchLog, result: SearchResult) -> str:
    winner = log.search.labels[result.leaderboard[0].trial]
    link = version_link(result.registered.name, result.registered.version)
    aucs = " and ".join(f"`{key}` {auc:.4f}" for key, auc in _aucs(result).items())
    return f"Winner: `{winner}`, with {aucs}. Refitted on all students, it is {link}."


def _aucs(findings: Findings) -> dict[str, float]:
    aucs = {"valid_auc": findings.valid_auc, f"{_test_name(findings)}_auc": findings.test_auc}
    return {key: auc for key, auc in aucs.items() if auc is not None}


def _save_trial_model(model: SavedModel, folder: Location) -> None:
    model.save(folder / TRIAL_MODEL)


def _test_name(findings: Findings) -> str:
    """Runs are compared by `test_auc`, so a figure that is not held out must have another name."""
    return "not_held_out" if findings.test_overlap else "test"


def _measured(findings: Findings) -> dict[str, dict[str, Any]]:
    parts = {"valid": findings.valid, _test_name(findings): findings.test}
    return {part: measures for part, measures in parts.items() if measures is not None}
