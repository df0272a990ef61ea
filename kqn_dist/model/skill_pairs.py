"""How students' residuals on two skills go together, as sums over two disjoint halves of the students."""

from dataclasses import dataclass, fields

import numpy as np
import safetensors.numpy

from kqn_dist.core.batch import Codes, Flags, Floats, Ints


@dataclass(frozen=True)
class SkillPairs:
    """A row for each pair, with `first < second`. The other arrays have a column for each half.

    A residual is how much better a student did on a skill than their ability and the questions predict,
    scaled to unit variance. So `products / students` is a correlation.
    """

    first: Codes
    second: Codes
    students: Floats  # who practised both
    products: Floats  # the sum of the products of their two residuals
    squares: Floats  # the sum of the squares of those products
    nearness: Floats  # the sum of how close in their histories the two skills were, each from 0 to 1
    overlap: Floats  # `students` over the geometric mean of the two skills' students

    def __len__(self) -> int:
        return len(self.first)

    def take(self, rows: Ints | Flags) -> SkillPairs:
        return SkillPairs(*(getattr(self, field.name)[rows] for field in fields(self)))

    def among(self, skills: Ints, count: int) -> SkillPairs:
        """The pairs within these of the `count` skills, which are numbered by their place in `skills`."""
        places = np.full(count, -1, np.int32)
        places[skills] = np.arange(len(skills))
        ends = np.sort([places[self.first], places[self.second]], axis=0)
        return SkillPairs(**vars(self) | {"first": ends[0], "second": ends[1]}).take(ends[0] >= 0)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in vars(self).items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> SkillPairs:
        return cls(**safetensors.numpy.load(content))
