"""Where a command runs, and whom it tells how far it is."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from kqn_dist.cluster import session
from kqn_dist.core.errors import InputError
from kqn_dist.data.cache import prepare_cached
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.preparing import open_prepared, prepare
from kqn_dist.data.profile import carried_on
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.reading.sources import find_sources
from kqn_dist.data.threads import Spread
from kqn_dist.storage.locations import Location, home
from kqn_dist.workflows.cache_limits import CacheLimits
from kqn_dist.workflows.progress import Progress


class Context:
    """Ray starts on first need, so that small work never waits for it."""

    def __init__(self, address: str | None = None, progress: Progress | None = None) -> None:
        self.address, self.progress = address, progress or Progress()
        self._stack, self._connected = ExitStack(), False
        self._cache_limits: CacheLimits | None = None  # once the cache has been used

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        if self._cache_limits is not None and (kind is None or issubclass(kind, InputError)):
            self._cache_limits.enforce()

    def connect(self) -> None:
        if not self._connected:
            self.progress.stage("Starting Ray" if session.is_private(self.address) else "Joining Ray")
            self._stack.enter_context(session.connect(self.address))
            self._connected = True

    def require_shared(self, folder: Location, what: str) -> None:
        """On a cluster, refuse a folder that only one node has."""
        if self.address is not None:
            self.connect()
            from kqn_dist.cluster.resources import require_shared

            require_shared(folder, f"{what} ({folder.shown})")

    def dataset(
        self,
        inputs: Sequence[str],
        options: ReadOptions,
        out: Location | None = None,
        overwrite: bool = False,
    ) -> Dataset:
        """Prepare `inputs` into `out`, or else into the cache, where every worker can read them."""
        if out is None and (prepared := open_prepared(inputs)) is not None:
            self.require_shared(Location.of(inputs[0]), "The dataset")
            if options.remembered is not None:
                carried_on(options.remembered, prepared.summary.reading)  # refuses one that does not fit
            dataset = prepared
        else:
            spread = self._spread_for(inputs)
            self.require_shared(out or home(), "--out" if out else "KQN_DIST_HOME")
            self.progress.stage("Reading the log")
            if out is None:
                self._cache_limits = CacheLimits.from_environment()
                dataset = prepare_cached(inputs, options, self._stack, spread)
            else:
                dataset = prepare(inputs, out, options, overwrite, spread)
        if out is None:
            self.progress.read(inputs, dataset.summary.shown())
        return dataset

    def _spread_for(self, inputs: Sequence[str]) -> Spread | None:
        """Ray tasks on a cluster, unless only this process can read the files."""
        if self.address is None:
            return None
        files = [source.location for source in find_sources(inputs)[:100]]
        self.connect()
        from kqn_dist.cluster import resources, tasks

        return tasks.spread if resources.is_shared(files) else None
