"""A prepared log: its summary, its vocabulary and its shards."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from kqn_dist.core.errors import InputError
from kqn_dist.data import migration
from kqn_dist.data.reading.cells import as_seen, plainest_spellings
from kqn_dist.data.reading.sources import natural
from kqn_dist.data.shards import Shard
from kqn_dist.data.summary import Summary
from kqn_dist.storage.locations import Location
from kqn_dist.storage.manifests import from_json
from kqn_dist.storage.publishing import Format

DATASET = Format("prepared dataset", 2)
SKILLS_FILE = "skills.json"

Part = Literal["train", "valid", "all"]


def checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(memoryview(content))


def read_checked(folder: Location, checksums: dict[str, str], name: str) -> Any:
    """A stored file's content, unless it has changed since it was written."""
    file = folder / name
    if not file.is_file():
        raise InputError(f"{folder.shown} is damaged: {name} is missing.")
    content = file.read_buffer()
    if checksum(content) != checksums.get(name):
        raise InputError(f"{folder.shown} is damaged: {name} is not as it was written.")
    return content


def write_files(files: dict[str, Any], root: Location) -> dict[str, str]:
    """Store files by their names below `root`, and give their checksums."""
    for name, content in files.items():
        (root / name).write(content)
    return {name: checksum(content) for name, content in files.items()}


def _read_shard(folder: Location, checksums: dict[str, str], index: int, columns: list[str] | None) -> Shard:
    return Shard.read(lambda name: read_checked(folder, checksums, f"shards/{name}"), index, columns)


@dataclass(frozen=True)
class Skills:
    """Skill codes index these lists."""

    ids: list[str]
    names: list[str]  # "" where there is none
    responses: list[int]

    def codes_in(self, vocabulary: Sequence[str]) -> NDArray[np.int32]:
        return codes_in(self.ids, vocabulary)


def codes_in(skills: Sequence[str], vocabulary: Sequence[str]) -> NDArray[np.int32]:
    """The place of each skill in `vocabulary`, or -1."""
    places = {as_seen(skill): place for place, skill in enumerate(vocabulary)}
    return np.array([places.get(as_seen(skill), -1) for skill in skills], np.int32)


def vocabulary_of(skills: Iterable[str]) -> list[str]:
    """Each skill once, in natural order. Of spellings that look the same, the plainest stands for all."""
    return sorted(plainest_spellings(skills).values(), key=natural)


@dataclass(frozen=True, eq=False)
class Dataset:
    summary: Summary
    skills: Skills
    home: Location | Shard  # a folder, or the only shard of a log in memory
    v1: migration.V1 | None = None  # its shards are of format 1, and are upgraded as they are read

    @classmethod
    def open(cls, folder: Location) -> Dataset | None:
        manifest = DATASET.read(folder)
        if manifest is None:
            return None
        checksums = from_json(dict[str, str], manifest.get("checksums"), folder.shown)
        skills = Skills(**json.loads(read_checked(folder, checksums, SKILLS_FILE).to_pybytes()))
        if manifest["format"] > 1:
            return cls(from_json(Summary, manifest, folder.shown), skills, folder)
        v1 = migration.V1.of(manifest)
        stored = (_read_shard(folder, checksums, index, None) for index in range(len(manifest["shards"])))
        return cls(v1.summary(stored, skills.ids), skills, folder, v1)

    def __len__(self) -> int:
        return len(self.summary.shards)

    def __iter__(self) -> Iterator[Shard]:
        return (self.shard(index) for index in range(len(self)))

    @property
    def fingerprint(self) -> str:
        return self.summary.fingerprint

    def former_fingerprints(self) -> list[str]:
        """The fingerprints by which searches and score results of format 1 may know this log."""
        if self.v1 is not None:
            return [self.v1.fingerprint]
        return migration.former_fingerprints(self, self.skills.ids, self.summary.reading)

    def shard(self, index: int, columns: list[str] | None = None) -> Shard:
        if isinstance(self.home, Shard):
            return self.home
        if self.v1 is None:
            return _read_shard(self.home, self.summary.checksums, index, columns)
        return self.v1.upgrade(
            _read_shard(self.home, self.summary.checksums, index, None), self.summary.reading
        )

    def count(self, what: str, part: Part) -> list[int]:
        """For each shard, a `part`'s number of students, responses, targets or correct targets."""
        parts = ("train", "valid") if part == "all" else (part,)
        return [sum(getattr(getattr(shard, p), what) for p in parts) for shard in self.summary.shards]

    def unknown_responses(self, vocabulary: Sequence[str]) -> int:
        """How many responses are to skills outside a model's `vocabulary`. Most of them is an error."""
        unknown = self.skills.codes_in(vocabulary) < 0
        counts = np.array(self.skills.responses) * unknown
        if counts.sum() > self.summary.responses / 2:
            raise InputError(
                f"{counts.sum():,} of {self.summary.responses:,} responses are to skills that the model "
                f"has not seen, such as '{self.skills.ids[counts.argmax()]}'; its own look like "
                f"'{vocabulary[0]}'. Is it the wrong model, or the wrong --skill-col?"
            )
        return int(counts.sum())
