"""One writer at a time for a folder."""

import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from kqn_dist.core.errors import InputError, KqnError
from kqn_dist.storage.locations import Location, fences
from kqn_dist.storage.retries import without_waiting

LOCK = ".lock"
LEASE_SECONDS = 20.0


def locked(folder: Location, wait: bool = False) -> AbstractContextManager[Callable[[], None]]:
    """Hold `folder`. The value is a function that raises if the hold has been lost.

    This process's own writes below `folder` make that check by themselves.
    """
    return _file_lock(folder, wait) if folder.is_local else _leased(folder, wait)


def _busy(folder: Location) -> InputError:
    return InputError(f"Another run is writing to {folder.shown}. Wait for it to end.")


@contextmanager
def _file_lock(folder: Location, wait: bool) -> Iterator[Callable[[], None]]:
    folder.make_folder()
    try:
        held = FileLock((folder / LOCK).path).acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise _busy(folder) from None
    with held:
        yield lambda: None


@contextmanager
def _leased(folder: Location, wait: bool) -> Iterator[Callable[[], None]]:
    lease, done = Lease.acquire(folder, wait), threading.Event()

    def keep_renewing() -> None:
        while not done.wait(LEASE_SECONDS / 5):
            with suppress(OSError, KqnError), without_waiting():
                lease.renew()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    fences[folder] = lease.fence
    try:
        yield lease.renew
    finally:
        fences.pop(folder, None)
        done.set()
        renewer.join()
        lease.release()


class Lease:
    """Object stores have no locks, but their listings are consistent.

    A run writes a claim and then lists the claims, so two runs cannot both see only their own. It
    deletes claims that are no longer renewed. The holder renews by writing its next claim and then
    finding its last one still there, so it cannot miss a takeover, however long it has stalled.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._claims = folder, folder / LOCK
        self._owner, self._number = uuid.uuid4().hex, 0
        self._renewed, self._lost = time.monotonic(), False
        self._mutex, self._renewing = threading.RLock(), False

    @classmethod
    def acquire(cls, folder: Location, wait: bool) -> Lease:
        """Wait until a dead holder's claim lapses. Unless told to `wait`, refuse if the holder is alive."""
        seen: dict[str, int] = {}
        while True:
            lease = cls(folder)
            try:
                if not (rivals := lease._claim()):
                    return lease
            except BaseException:
                lease.release()
                raise
            lease.release()
            if not wait and any(renewed > seen.get(owner, renewed) for owner, renewed in rivals.items()):
                raise _busy(folder)
            seen = rivals
            time.sleep(random.uniform(0.05, 0.1) * LEASE_SECONDS)

    def renew(self) -> None:
        """Raises if another run has taken this one for dead."""
        with self._mutex:
            self._renewing = True
            try:
                if not self._lost:
                    started, last = time.monotonic(), self._name(self._number)
                    self._name(self._number + 1).write(b"claim")
                    self._lost = not last.is_file()
                if self._lost:
                    raise KqnError(f"Another run has taken over {self._folder.shown}.")
                self._number, self._renewed = self._number + 1, started
                last.remove()
            finally:
                self._renewing = False

    def fence(self) -> None:
        """Make sure that half the lease's time is left, which usually needs no request."""
        with self._mutex:
            if not self._renewing and (self._lost or time.monotonic() - self._renewed > LEASE_SECONDS / 2):
                self.renew()

    def release(self) -> None:
        with suppress(OSError, KqnError), without_waiting():  # a claim that stays behind lapses
            for name in self._claims.files():
                if name.startswith(self._owner):
                    (self._claims / name).remove()

    def _name(self, number: int) -> Location:
        return self._claims / f"{self._owner}.{number}"

    def _claim(self) -> dict[str, int]:
        """Write a claim. Gives the live rivals, each with the time of its last renewal."""
        mine = self._name(0)
        mine.write(b"claim")
        while True:
            times = {entry.base_name: entry.mtime_ns for entry in self._claims.entries() if entry.is_file}
            if mine.name not in times:
                raise KqnError(f"Another run has taken over {self._folder.shown}.")
            oldest = times.pop(mine.name) - LEASE_SECONDS * 1e9  # by the store's clock, not ours
            live = sorted((renewed, name) for name, renewed in times.items() if renewed > oldest)
            if live or not times:
                return {name.partition(".")[0]: renewed for renewed, name in live}
            for name in times:  # their owner may be renewing just now, so look again afterwards
                (self._claims / name).remove()
