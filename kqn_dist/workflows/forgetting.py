"""`kqn-dist forget`."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from kqn_dist.core.errors import InputError, KqnError
from kqn_dist.data import cache_entries
from kqn_dist.data.cache_entries import Entry
from kqn_dist.data.dataset import DATASET, read_checked
from kqn_dist.data.reading import lookups
from kqn_dist.data.shards import Shard
from kqn_dist.scoring import forgetting
from kqn_dist.scoring.results import SCORES
from kqn_dist.scoring.student_ids import loosely
from kqn_dist.storage.locations import Location
from kqn_dist.storage.locks import LOCK
from kqn_dist.storage.publishing import MANIFEST, is_unfinished
from kqn_dist.workflows.progress import Progress


def forget(
    scores: Sequence[str], given: Sequence[str], file: str | None, encoding: str | None, progress: Progress
) -> dict[str, Any]:
    listed = [*given, *(lookups.student_list(file, encoding) if file else ())]
    if not (ids := list(dict.fromkeys(filter(None, map(str.strip, listed))))):
        raise InputError(
            "No student is named. Give --student ID, or --students FILE with an id on each line."
        )
    folders = list(dict.fromkeys(map(Location.of, scores)))
    for folder in folders:
        _check(folder)

    progress.stage("Removing students from the scores")
    results = {folder.shown: forgetting.forget(folder, ids) for folder in folders}
    notices = [notice for result in results.values() for notice in result.notices]
    for notice in notices:
        progress.note(notice)
    progress.stage("Removing students from the cache")
    cached, deleted = _forget_cached(ids)
    for folder in filter(is_unfinished, folders):
        raise KqnError(f"{folder.shown} still has a draft, which may hold these students. Run forget again.")
    found = cached.union(*(result.asked for result in results.values()))
    return {
        "students": len(found),
        "not_found": [student for student in ids if student not in found],
        "results": {name: result.students for name, result in results.items()},
        "cached_datasets": deleted,
        "notices": notices,
    }


def _check(folder: Location) -> None:
    """Refuse before any folder has changed."""
    if folder.is_file() or (SCORES.read(folder) is None and not _is_only_a_draft(folder)):
        raise InputError(f"{folder.shown} holds no score result. Give the --out folder of kqn-dist score.")
    try:
        SCORES.check_target(folder, overwrite=True)
    except InputError as error:
        reason = str(error).partition(" --out")[0]
        raise InputError(f"{reason} Move it away, and remove the students from it yourself.") from None


def _is_only_a_draft(folder: Location) -> bool:
    """Whether a first run was cut off here, or an earlier `forget` has deleted what it left."""
    names = [entry.base_name for entry in folder.entries()]
    return MANIFEST not in names and (is_unfinished(folder) or names == [LOCK])


def _forget_cached(ids: Sequence[str]) -> tuple[set[str], int]:
    """Delete every cached dataset that may have one of them. Gives the ids found, and how many went."""
    cache_entries.finish_deletions()
    wanted = pl.DataFrame({"given": ids}).with_columns(loose=loosely(pl.Series(ids)))
    found, deleted, busy = set[str](), 0, 0
    for entry in cache_entries.entries():
        if (present := _present(entry, wanted)) != set():
            found |= present or set()
            gone = cache_entries.delete(entry.key)
            deleted, busy = deleted + gone, busy + (not gone)
    if busy:
        raise KqnError(
            f"Running commands are using {busy} of the cached datasets that may have these students. "
            "All else is done. Run forget again when they have ended."
        )
    return found, deleted


def _present(entry: Entry, wanted: pl.DataFrame) -> set[str] | None:
    """The wanted ids that an entry has, or None if it is not whole enough to tell."""
    found = set[str]()
    try:
        if (manifest := DATASET.read(entry.folder)) is None or is_unfinished(entry.folder):
            return None
        for index in range(len(manifest["shards"])):
            content = read_checked(
                entry.folder, manifest["checksums"], f"shards/{Shard.file_names(index)[0]}"
            )
            stored = loosely(pl.read_parquet(content.to_pybytes(), columns=["student_id"])["student_id"])
            found.update(wanted.filter(pl.col("loose").is_in(stored.implode()))["given"])
    except InputError, FileNotFoundError:
        return None
    return found
