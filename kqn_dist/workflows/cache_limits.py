"""Keeping the dataset cache within its size and age."""

import logging
import math
import os
import time
from dataclasses import dataclass

from kqn_dist.core.errors import InputError, KqnError
from kqn_dist.data import cache, cache_entries
from kqn_dist.storage.retries import without_waiting

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheLimits:
    size: float  # bytes
    age: float  # seconds since the last use

    @classmethod
    def from_environment(cls) -> CacheLimits:
        return cls(_number("KQN_DIST_CACHE_GB", 10) * 1e9, _number("KQN_DIST_CACHE_DAYS", 14) * 86400)

    def enforce(self) -> None:
        """Delete the least recently used datasets. A failure here must not fail the command before it."""
        try:
            with without_waiting():
                self._enforce()
        except (KqnError, OSError) as error:
            _log.warning("The dataset cache was not trimmed: %s", error)

    def _enforce(self) -> None:
        cache_entries.finish_deletions()
        entries, oldest = cache_entries.entries(), time.time() - self.age
        size, needed = sum(entry.size for entry in entries), None
        for entry in entries:
            if size <= self.size and entry.used > oldest:
                return
            if needed is None:
                from kqn_dist.workflows.searches import unfinished_fingerprints  # which loads MLflow

                needed = unfinished_fingerprints()
            if cache.fingerprint_of(entry) not in needed and cache_entries.delete(entry.key):
                size -= entry.size


def _number(name: str, default: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise InputError(f"{name} must be a number from 0 up, or inf for no limit, not '{os.environ[name]}'.")
    return value
