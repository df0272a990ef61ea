"""The manifest of the folder that `score` writes."""

from dataclasses import astuple, dataclass, field

from kqn_dist.core.errors import InputError
from kqn_dist.data.dataset import read_checked
from kqn_dist.data.reading.choices import Reading
from kqn_dist.scoring.continuation import Restarts
from kqn_dist.scoring.layers import Layer
from kqn_dist.storage.locations import Location
from kqn_dist.storage.manifests import from_json
from kqn_dist.storage.publishing import MANIFEST, Format, Json

SCORES = Format("score result", 2)


@dataclass(frozen=True)
class Counts:
    """See docs/scoring.md. Those of shards add up."""

    students: int = 0
    responses: int = 0
    unknown_skill_responses: int = 0
    new_students: int = 0
    continued_students: int = 0
    idle_students: int = 0
    late_students: int = 0
    rescored_students: int = 0
    replayed_responses: int = 0
    corrected_responses: int = 0
    starting_state_students: int = 0
    history_responses: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: Counts) -> Counts:
        return self + Counts(*(-count for count in astuple(other)))

    @property
    def at_rest(self) -> Counts:
        """The counts of these students on a night when none of them answers."""
        return Counts(
            students=self.students,
            idle_students=self.students,
            starting_state_students=self.starting_state_students,
            history_responses=self.history_responses,
        )


@dataclass(frozen=True)
class Origin:
    """Digests of what a result was made from, by which a repeat of its run is known."""

    request: str = ""  # the input's content, the model and the options
    layout: str = ""  # where in the input's files each row stands
    earlier: str | None = None  # the id of the result that it carries on


@dataclass(frozen=True)
class Manifest:
    """Format 1 lacks the fields that have defaults, but for `files`."""

    id: str
    model: str
    model_digest: str
    counts: Counts
    auc: float | None
    changed_only: bool
    shards: int
    has_student_ids: bool
    inputs: list[str]  # digests of the content of every input so far
    checksums: dict[str, str]
    reading: Reading | None = None
    restarts: Restarts = Restarts()  # noqa: RUF009
    origin: Origin = Origin()
    former_inputs: list[str] = field(default_factory=list)  # `inputs`, as long as the format was 1
    unknown_skills: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    older_shards: list[int] = field(default_factory=list)  # `shards` of each older layer
    sizes: dict[str, int] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, stored: Json, folder: Location) -> Manifest:
        return from_json(cls, stored, (folder / MANIFEST).shown)

    @property
    def layers(self) -> list[Layer]:
        """The oldest first."""
        return [*(Layer(shards, n) for n, shards in enumerate(self.older_shards)), Layer(self.shards)]

    def is_intact(self, folder: Location) -> bool:
        """Whether every file is still there, and as it was written."""
        if not self.sizes.items() <= folder.sizes().items():
            return False
        try:
            for name in self.checksums:
                read_checked(folder, self.checksums, name)
        except InputError:
            return False
        return True
