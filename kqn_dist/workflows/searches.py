"""A search's folder, which says what the search is and outlives its driver."""

import itertools
import re
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from kqn_dist.core.clock import now_ms
from kqn_dist.core.errors import InputError, check_format
from kqn_dist.core.settings import FORMER_DEFAULTS, Settings
from kqn_dist.data.dataset import Dataset
from kqn_dist.storage.locations import Location, home
from kqn_dist.storage.manifests import from_json, to_json
from kqn_dist.workflows.spec import FORMER_GRID, Grid, Spec

if TYPE_CHECKING:
    from kqn_dist.workflows.search_results import SearchResult

FORMAT = 1
_RECORD, _RESULT = "search.json", "result.json"


class StoredSpec(NamedTuple):
    points: list[list[dict[str, Any]]]  # for each point of the grid, its settings with each seed
    asha: bool
    dkt: bool


class Identity(msgspec.Struct, frozen=True):
    """What a search is of: fingerprints, settings and a model's digest."""

    dataset: str
    test: str | None = msgspec.field(name="test set")
    spec: StoredSpec
    init: str | None = msgspec.field(name="--init model")


@dataclass(frozen=True)
class SearchRecord:
    format: int
    id: str
    started: int  # milliseconds since 1970
    identity: Identity


@dataclass(frozen=True)
class Subject:
    """What a command asks to search."""

    dataset: Dataset
    test: Dataset | None
    spec: Spec
    dkt: bool
    init: str | None  # a model's digest

    def identity(self) -> Identity:
        points = [[settings.as_dict() for settings in point] for point in self.spec.points()]
        return Identity(
            self.dataset.fingerprint,
            self._test_fingerprint,
            StoredSpec(points, self.spec.asha, self.dkt),
            self.init,
        )

    def changes_from(self, stored: Identity) -> list[str]:
        """The parts that differ from those of a stored search, by the names that a user knows."""
        same = {
            "dataset": stored.dataset == self.dataset.fingerprint or stored.dataset in self._former[0],
            "test set": stored.test == self._test_fingerprint or stored.test in self._former[1],
            "spec": self._has_spec(stored.spec, self._grid_of(stored.spec)),
            "--init model": self.init == stored.init,
        }
        return [part for part, is_same in same.items() if not is_same]

    def with_grid_of(self, stored: StoredSpec) -> Subject:
        """With the default grid written out, as the search began with it."""
        return replace(self, spec=replace(self.spec, axes=self._grid_of(stored)))

    def _grid_of(self, stored: StoredSpec) -> Grid:
        former = self.spec.grid(FORMER_GRID)
        return former if self._has_spec(stored, former) else self.spec.grid()

    @property
    def _test_fingerprint(self) -> str | None:
        return None if self.test is None else self.test.fingerprint

    @cached_property
    def _former(self) -> tuple[list[str], list[str]]:
        """The fingerprints that 0.1.0 may have given the dataset and the test set. Each takes a pass."""
        return (
            self.dataset.former_fingerprints(),
            [] if self.test is None else self.test.former_fingerprints(),
        )

    def _has_spec(self, stored: StoredSpec, grid: Grid) -> bool:
        points = replace(self.spec, axes=grid).points()
        shape, stored_shape = [len(point) for point in points], [len(point) for point in stored.points]
        return (shape, self.spec.asha, self.dkt) == (stored_shape, stored.asha, stored.dkt) and all(
            _has_settings(settings, values, self.spec.axes)
            for point, stored_point in zip(points, stored.points, strict=True)
            for settings, values in zip(point, stored_point, strict=True)
        )


def _has_settings(settings: Settings, stored: dict[str, Any], given: Collection[str]) -> bool:
    """A setting that is newer than the record counts only if the user has `given` it."""
    wanted, had = settings.as_dict(), Settings.from_stored(stored).as_dict()
    wanted |= {key: value for key, value in FORMER_DEFAULTS.items() if key not in given and had[key] == value}
    return all(wanted[key] == had[key] for key in wanted if key in stored or key in given)


def unfinished_fingerprints() -> set[str]:
    """Those of the datasets that running and resumable searches read."""
    found = set()
    for folder in _folders():
        if not (folder / _RESULT).exists():
            with suppress(InputError):  # one that cannot be read cannot be resumed
                identity = Search.read(folder).record.identity
                found |= {identity.dataset, (identity.test or identity.dataset).partition(" since ")[0]}
    return found


def _folders() -> list[Location]:
    root = home() / "searches"
    folders = (root / entry.base_name for entry in root.entries() if not entry.is_file)
    return [folder for folder in folders if (folder / _RECORD).exists()]


@dataclass(frozen=True)
class Search:
    folder: Location
    record: SearchRecord

    @classmethod
    def find(cls, subject: Subject, name: str | None, resume: bool) -> Search:
        """The search to carry on, or a new one that `begin` has yet to store."""
        root = home() / "searches"
        if name is None and resume:
            return cls._latest(subject)._checked(subject)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}" if name is None else name
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise InputError("--name takes up to 100 letters, digits, dots, dashes and underscores.")
        if not (root / name / _RECORD).exists():
            return cls(root / name, SearchRecord(FORMAT, uuid.uuid4().hex, now_ms(), subject.identity()))
        if not resume:
            raise InputError(
                f"A search named {name} exists. Carry it on with --resume, or choose another --name."
            )
        return cls.read(root / name)._checked(subject)

    def begin(self, subject: Subject) -> Search:
        """With the folder locked: store the record, unless another run has done so since `find`."""
        if (self.folder / _RECORD).exists():
            return self.read(self.folder)._checked(subject)
        (self.folder / _RECORD).write_json(to_json(self.record))
        return self

    @property
    def model_folder(self) -> Location:
        return self.folder / "model"

    def trials(self) -> list[list[tuple[Location, Settings]]]:
        """For each point of the grid, its trials' folders and the settings that they began with."""
        folders = (self.folder / "trials" / f"trial-{number:03}" for number in itertools.count(1))
        return [
            [(next(folders), Settings.from_stored(values)) for values in point]
            for point in self.record.identity.spec.points
        ]

    @property
    def is_finished(self) -> bool:
        return (self.folder / _RESULT).exists()

    def result(self) -> SearchResult | None:
        from kqn_dist.workflows.search_results import SearchResult  # which loads PyTorch

        if not self.is_finished:
            return None
        return from_json(SearchResult, (self.folder / _RESULT).read_json(), f"The search {self.folder.name}")

    def finish(self, result: SearchResult) -> None:
        (self.folder / _RESULT).write_json(result.as_dict())

    @classmethod
    def read(cls, folder: Location) -> Search:
        stored, what = (folder / _RECORD).read_json(), f"The search {folder.name}"
        check_format(what, stored.get("format"), FORMAT)
        return cls(folder, from_json(SearchRecord, stored, what))

    @classmethod
    def _latest(cls, subject: Subject) -> Search:
        searches = [cls.read(folder) for folder in _folders()]
        if not searches:
            raise InputError(f"There is no search to resume in {home().shown}.")
        return max(
            searches,
            key=lambda search: (
                not subject.changes_from(search.record.identity),
                not search.is_finished,
                search.record.started,
            ),
        )

    def _checked(self, subject: Subject) -> Search:
        if changed := subject.changes_from(self.record.identity):
            raise InputError(
                f"Cannot resume {self.folder.name}: its {' and '.join(changed)} changed. "
                "Run it as it was, or start a new search without --resume."
            )
        return self
