"""A step's own vocabulary: the skills and questions of its batch, numbered afresh.

The network then runs with just those rows of its large tables, so that a step's arithmetic, its update and
what its workers exchange all follow the batch, whatever the size of the whole vocabulary.
"""

from operator import attrgetter

import numpy as np
from torch import Tensor

from kqn_dist.core.batch import Codes, Histories
from kqn_dist.core.devices import to_device
from kqn_dist.core.jit import compiled
from kqn_dist.model.network import Network

SMALL_TABLE = 256
"""A table of no more rows is used whole."""


class LargeTables:
    def __init__(self, network: Network) -> None:
        tensors = {name: attrgetter(name)(network) for name in network.row_tables}
        self.columns = {n: c for n, c in network.row_tables.items() if len(tensors[n]) > SMALL_TABLE}
        self._constants = {name: tensors[name] for name in self.columns if not tensors[name].requires_grad}
        self._places = {
            column: np.zeros(len(tensors[name]), np.int32) for name, column in self.columns.items()
        }

    def narrow(self, batch: Histories) -> tuple[Histories, dict[str, Codes]]:
        """The batch numbered over the rows that it uses, and those rows by table. Row 0 stays row 0."""
        used = dict.fromkeys(self._places, np.zeros(1, np.int32))
        for column, places in self._places.items():
            if column in batch.columns:
                used[column], codes = _renumber(batch[column], places)
                batch = batch.with_columns(**{column: codes})
        return batch, {name: used[column] for name, column in self.columns.items()}

    def constants(self, rows: dict[str, Codes]) -> dict[str, Tensor]:
        """Those rows of the tables that are not learnt."""
        return {n: t.index_select(0, to_device(rows[n], t.device)) for n, t in self._constants.items()}


@compiled()
def _renumber(codes: Codes, places: Codes) -> tuple[Codes, Codes]:
    """The distinct codes after a 0, and each code's place among them. `places` is zero before and after."""
    used, renumbered, count = np.zeros(len(codes) + 1, np.int32), np.empty_like(codes), 1
    for row, code in enumerate(codes):
        if code and not places[code]:
            places[code], used[count] = count, code
            count += 1
        renumbered[row] = places[code]
    for code in used[:count]:
        places[code] = 0
    return used[:count], renumbered
