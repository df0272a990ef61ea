"""Result folders that appear whole or not at all.

A run writes a draft under `.work/KEY`. Writing the draft's manifest is the commit: until then the
earlier result is untouched, and from then on anyone can finish moving the draft into place. The
manifest moves last, so a folder that has one is whole. `.work` goes when the run ends, so a result
that has it beside it may be that of a run which was cut off.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from kqn_dist.core.errors import InputError, KqnError, check_format
from kqn_dist.storage.locations import Location
from kqn_dist.storage.locks import LOCK, locked
from kqn_dist.storage.retries import without_waiting

MANIFEST = "manifest.json"
_WORK, _DRAFT, _SCRATCH = ".work", "draft", "scratch"
_OLD_MANIFEST, _CLEARED = "old.json", "cleared"
_log = logging.getLogger(__name__)

Json = dict[str, Any]


@dataclass(frozen=True)
class Format:
    kind: str
    version: int

    def read(self, folder: Location) -> Json | None:
        """The manifest of the finished result in `folder`, if it holds one of this kind."""
        if not (folder / MANIFEST).is_file():
            if _committed(folder):
                with locked(folder, wait=True):
                    _recover(folder)
            if not (folder / MANIFEST).is_file():
                return None
        manifest = (folder / MANIFEST).read_json()
        if manifest.get("kind") != self.kind:
            return None
        check_format(f"The {self.kind} in {folder.shown}", manifest.get("format"), self.version)
        return manifest

    def check_target(self, out: Location, overwrite: bool) -> Json | None:
        """Refuse a folder that holds anything but an earlier result that may be replaced.

        Gives that result's manifest. One whose run was cut off passes, as this may be the same run again.
        """
        if out.is_file():
            raise InputError(f"{out.shown} is a file. --out needs a new or empty folder.")
        manifest = self.read(out)
        ours = {MANIFEST, *manifest.get("files", ())} if manifest else set()
        # Without a result, the top level tells enough, however large the folder is.
        for name in out.files() if manifest else sorted(entry.base_name for entry in out.entries()):
            parts = name.split("/")
            if name not in ours and parts[0] not in (_WORK, LOCK) and parts[-1] != ".DS_Store":
                raise InputError(
                    f"{out.shown} holds {name}, which is not part of a {self.kind}. "
                    "--out needs a new or empty folder."
                )
        if manifest and not overwrite and not is_unfinished(out):
            raise self.occupied(out)
        return manifest

    def occupied(self, out: Location) -> InputError:
        return InputError(f"{out.shown} already holds a {self.kind}. Replace it with --overwrite.")

    @contextmanager
    def drafting(self, out: Location, overwrite: bool = True, wait: bool = False) -> Iterator[Transaction]:
        """Become the only writer of `out`. Call `check_target` first, or a wrong folder gains a lock file."""
        with locked(out, wait) as confirm:
            _recover(out)
            transaction = Transaction(self, out, confirm, self.check_target(out, overwrite), overwrite)
            yield transaction
            try:
                (out / _WORK).remove()
            except (OSError, KqnError) as error:
                _log.warning("The result is whole, but %s is left behind: %s", (out / _WORK).shown, error)


@dataclass
class Transaction:
    format: Format
    out: Location
    confirm: Callable[[], None]
    current: Json | None  # the manifest of the result that `out` holds
    overwrite: bool
    committing: bool = False

    def require_replaceable(self) -> None:
        if self.current is not None and not self.overwrite:
            raise self.format.occupied(self.out)

    def open(self, key: str) -> tuple[Location, Location]:
        """The draft folder for `key` and a scratch folder, as an interrupted run left them.

        That run may have been deleting them, so the presence of one file vouches for no other.
        """
        work = self.out / _WORK / key
        for folder, kept in ((work.parent, (key,)), (work, (_DRAFT, _SCRATCH))):
            for entry in folder.entries():
                if entry.base_name not in kept:
                    (folder / entry.base_name).remove()
        return work / _DRAFT, work / _SCRATCH

    def discard(self) -> None:
        """Delete the draft of a run that failed, as far as that is quickly done."""
        if not self.committing:
            with suppress(OSError, KqnError), without_waiting():
                (self.out / _WORK).remove()

    def commit(self, draft: Location, details: Json) -> Json:
        """Publish the draft. Without `overwrite`, it replaces only a result that differs in `id` alone."""
        files = []
        for name in draft.files():
            if name.endswith(".part"):  # left by a writer that was killed
                (draft / name).remove()
            else:
                files.append(name)
        manifest = {"kind": self.format.kind, "format": self.format.version, **details, "files": files}
        if self.current is not None and _content(self.current) != _content(manifest):
            self.require_replaceable()
        self.confirm()
        self.committing = True
        (draft / MANIFEST).write_json(manifest)
        if not _swap(draft, self.out):
            raise KqnError(f"Files have vanished from {draft.shown}. Run the command again.")
        return manifest


def is_unfinished(folder: Location) -> bool:
    """Whether a run has started to write a result to `folder`, and has not ended."""
    work = folder / _WORK
    return work.exists() and (work.is_local or bool(work.files()))  # some stores keep emptied folders


def _content(manifest: Json) -> str:
    return json.dumps(manifest | {"id": ""}, sort_keys=True)


def _committed(out: Location) -> Location | None:
    if out.is_file():
        return None
    drafts = (out / _WORK / entry.base_name / _DRAFT for entry in (out / _WORK).entries())
    return next((draft for draft in drafts if (draft / MANIFEST).is_file()), None)


def _recover(out: Location) -> None:
    if (draft := _committed(out)) is not None:
        _swap(draft, out)


def _swap(draft: Location, out: Location) -> bool:
    """Move a committed draft into place. Safe to repeat after an interruption at any point.

    Gives false, and keeps the earlier result, if the draft lacks a file.
    """
    work, files = draft.parent, (draft / MANIFEST).read_json()["files"]
    if not (work / _CLEARED).is_file():
        if not set(draft.files()).issuperset(files):
            (draft / MANIFEST).remove()
            return False
        if (out / MANIFEST).is_file():
            (out / MANIFEST).move_to(work / _OLD_MANIFEST)
        if (work / _OLD_MANIFEST).is_file():
            for name in _top_level((work / _OLD_MANIFEST).read_json()["files"]):
                if not out.is_local:
                    (out / name).remove()
                elif (out / name).exists():  # quicker than deleting it, while readers find no result
                    (out / name).move_to(work / f"old-{name}")
        (work / _CLEARED).write(b"yes")
    elif (out / MANIFEST).is_file():  # an earlier swap has ended, and only its traces are left
        (draft / MANIFEST).remove()
        return True
    for name in _top_level(files):
        if (draft / name).exists():
            (draft / name).move_to(out / name)
    (draft / MANIFEST).move_to(out / MANIFEST)
    return True


def _top_level(files: list[str]) -> list[str]:
    return sorted({name.split("/")[0] for name in files} - {"", ".", ".."})
