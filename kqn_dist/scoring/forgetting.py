"""Removing students from a score result. It is published anew, so a kill leaves the old or the new one."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kqn_dist.data.dataset import checksum, read_checked, write_files
from kqn_dist.data.shards import BUCKETS, Shard, bucket_of, part_name, read_students
from kqn_dist.scoring import group_removal
from kqn_dist.scoring.layers import OLDER, Layer
from kqn_dist.scoring.results import SCORES, Manifest
from kqn_dist.scoring.student_ids import as_seen, spellings
from kqn_dist.scoring.writing import csv_bytes
from kqn_dist.storage.locations import Location, copy_files
from kqn_dist.storage.publishing import Json, Transaction


@dataclass(frozen=True)
class Forgotten:
    asked: set[str]  # those of the given ids that the result had
    students: int
    notices: list[str]


def forget(folder: Location, ids: Sequence[str]) -> Forgotten:
    """The drafts of interrupted runs are deleted too, whoever is in them."""
    with SCORES.drafting(folder) as transaction:
        if transaction.current is None:
            return Forgotten(set(), 0, [])
        manifest = Manifest.of(transaction.current, folder)
        names = [layer.files_of(index)[0] for layer in manifest.layers for index in range(layer.shards)]
        students = pl.concat(read_students(read_checked(folder, manifest.checksums, name)) for name in names)
        wanted = spellings(ids, students["student_id"])
        found = students.with_columns(seen=as_seen(students["student_id"])).join(wanted, "seen")
        notices = _publish_without(found, transaction, manifest) if len(found) else []
        return Forgotten(set(found["given"]), found["student_id"].n_unique(), notices)


def _publish_without(found: pl.DataFrame, transaction: Transaction, manifest: Manifest) -> list[str]:
    assert transaction.current is not None
    folder, key = transaction.out, uuid.uuid4().hex
    draft, _ = transaction.open(key)
    try:
        removal = _Removal(folder, draft, manifest)
        buckets = bucket_of(found["hash"].to_numpy()).astype(int)
        for layer in reversed(manifest.layers):
            placed = found.with_columns(shard=buckets * layer.shards // BUCKETS)
            for (index,), some in placed.group_by("shard"):
                removal.rewrite_shard(layer, index, set(some["student_id"]))
        notices = removal.rewrite_groups()
        copy_files([(folder / name, draft / name) for name in manifest.files if name not in removal.handled])
        details = transaction.current | {"id": key} | removal.details()  # in the format that it had
        transaction.commit(draft, details)
    except BaseException:
        transaction.discard()
        raise
    return notices


class _Removal:
    """Writes the files that change to the draft, and keeps the rows that it leaves out of them."""

    def __init__(self, folder: Location, draft: Location, manifest: Manifest) -> None:
        self._folder, self._draft, self._manifest = folder, draft, manifest
        self._removed: dict[str, list[pl.DataFrame]] = {}  # by kind of file, such as `history.groups`
        self.handled: set[str] = set()

    def rewrite_shard(self, layer: Layer, index: int, ids: set[str]) -> None:
        """The newest layer goes with the tables, and comes first."""
        content, part = partial(read_checked, self._folder, self._manifest.checksums), part_name(index)
        *history, states = layer.files_of(index)
        shard = Shard.read(lambda name: content(f"{layer.folder}/{name}"), index)
        content(states)  # damage must not get a new checksum
        stays = (~shard.students["student_id"].is_in(ids)).arg_true().cast(pl.Int64).to_numpy()
        files = dict(zip(history, shard.take(stays).files(index).values(), strict=True))
        self.handled.update(write_files(files, self._draft))
        tables = [name for name in self._manifest.files if not name.startswith(("groups/", OLDER))]
        for name in tables if layer.number is None else [states]:
            if f"/{part}." in name and name not in self.handled:
                rewrite = _csv_without if name.endswith(".csv") else _parquet_without
                kind = "states" if name == states else name.replace(f"/{part}", "").rpartition(".")[0]
                self._removed.setdefault(kind, []).append(
                    rewrite(self._folder / name, self._draft / name, ids)
                )
                self.handled.add(name)

    def rewrite_groups(self) -> list[str]:
        if (
            name := next((name for name in self._manifest.files if name.startswith("groups/")), None)
        ) is None:
            return []
        self.handled.add(name)
        if "history.groups" not in self._removed:
            return [
                f"{self._folder.shown} does not say who is in which group, so its groups/ is deleted. "
                "The next score with --groups writes it again."
            ]
        members, mastery = (pl.concat(self._removed[kind]) for kind in ("history.groups", "mastery"))
        if not (dropped := group_removal.rewrite(self._folder / name, self._draft / name, members, mastery)):
            return []
        return [
            f"{self._folder.shown} has the mastery of changed students only, so {dropped:,} of its groups "
            "could not be corrected, and are deleted. The next score with --groups writes them again."
        ]

    def details(self) -> Json:
        """What changes in the manifest."""
        counts = self._manifest.counts
        states = pl.concat(self._removed["states"]).unique("student_id", keep="first")
        fewer = {
            "students": len(states),
            "history_responses": states["responses"].sum(),
            "starting_state_students": states["from_starting_state"].sum(),
        }
        changed = self.handled & self._manifest.checksums.keys()
        return {
            "counts": vars(counts) | {key: getattr(counts, key) - int(n) for key, n in fewer.items()},
            "checksums": self._manifest.checksums
            | {name: checksum((self._draft / name).read_buffer()) for name in changed},
            "sizes": {
                name: n for name, n in sorted(self._draft.sizes().items()) if not name.endswith(".part")
            },
        }


def _csv_without(source: Location, target: Location, ids: Collection[str]) -> pl.DataFrame:
    """Copy a table but for these students' rows, which it gives. Every cell stays the text that it is."""
    rows = pl.read_csv(source.read(), infer_schema=False)
    written = pl.read_csv(csv_bytes(pl.DataFrame({"id": list(ids)})), infer_schema=False)["id"]
    goes = pl.col("student_id").is_in(written.implode())
    target.write(rows.filter(~goes).write_csv().encode("utf-8-sig"))
    return rows.filter(goes)


def _parquet_without(source: Location, target: Location, ids: Collection[str]) -> pl.DataFrame:
    """The same for Parquet, a row group at a time. The file keeps the schema that its neighbours have."""

    def rewrite() -> pl.DataFrame:
        with source.open() as content, target.writer() as stream:
            file = pq.ParquetFile(content)
            removed = [file.schema_arrow.empty_table()]
            with pq.ParquetWriter(stream, file.schema_arrow, **_options_of(file.metadata)) as writer:
                for group in range(file.num_row_groups):
                    rows = file.read_row_group(group)
                    goes = pc.is_in(rows["student_id"], pa.array(list(ids), rows["student_id"].type))
                    writer.write_table(rows.filter(pc.invert(goes)))
                    removed.append(rows.filter(goes))
        return pl.DataFrame(pa.concat_tables(removed))

    return target.with_retries(rewrite)


def _options_of(metadata: Any) -> dict[str, Any]:
    columns = [
        metadata.row_group(0).column(i) for i in range(metadata.num_columns * bool(metadata.num_row_groups))
    ]
    return {
        "compression": {
            c.path_in_schema: "none" if c.compression == "UNCOMPRESSED" else "lz4" for c in columns
        },
        "use_dictionary": [column.path_in_schema for column in columns if column.has_dictionary_page],
        "write_statistics": False,
        "store_schema": b"ARROW:schema" in (metadata.metadata or {}),
    }
