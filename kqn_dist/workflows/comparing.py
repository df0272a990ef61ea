"""Two models on the same answers, and whether that is fair: `evaluate --against`, and `tune`'s champion."""

from dataclasses import dataclass, replace

from kqn_dist.core.errors import InputError
from kqn_dist.data import cache, provenance
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.moments import to_text
from kqn_dist.data.provenance import Provenance
from kqn_dist.data.splitting import Latest
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring.measuring import Evaluation, Tallies
from kqn_dist.storage.manifests import from_json, to_json
from kqn_dist.tracking.models import training_fingerprint
from kqn_dist.tracking.store import Store
from kqn_dist.workflows.models import Named


@dataclass(frozen=True)
class LeftOut:
    """Answers that a model cannot predict, as it has not seen their skills or any that came before."""

    unknown_to_model: int
    unknown_to_against: int
    unknown_to_both: int


@dataclass(frozen=True)
class Comparison:
    """The key `against` of `--json`."""

    model: str  # the one compared against
    auc: float  # its AUC on the answers that both predict
    own_auc: float  # and that of the evaluated model
    difference: float  # own_auc - auc
    interval: tuple[float, float] | None
    targets: int
    students: int
    left_out: LeftOut
    better: bool  # the interval is above zero
    held_out_checked: bool  # both models have a record of their training data

    def metrics(self) -> dict[str, float | None]:
        """As MLflow gets it."""
        low, high = self.interval or (None, None)
        values = {"auc": self.auc, "difference": self.difference, "low": low, "high": high}
        return {f"against.{key}": value for key, value in (values | {"targets": self.targets}).items()}


@dataclass(frozen=True)
class Leak:
    """Test answers that a model is known to have trained on."""

    responses: int
    ends: int | None  # the first second after its training data

    def explained(self, name: str, option: str) -> str:
        remedy = f"{option} '{to_text(self.ends)}' or later" if self.ends else "other students' answers"
        return f"{name} has trained on some of these answers, which flatters it. A fair test needs {remedy}."


def with_provenance(named: Named, store: Store) -> Named:
    """A model of format 1 has no record of its data. Its run has the fingerprint, and the cache the log."""
    if named.model.trained_on or not (fingerprint := training_fingerprint(store, named.run_id)):
        return named
    with cache.find(fingerprint) as dataset:
        entry = to_json(Provenance(fingerprint)) if dataset is None else provenance.describe(dataset)
    return replace(named, model=replace(named.model, trained_on=[entry]))


def find_leak(model: SavedModel, test: Dataset) -> Leak | None:
    log, since = (test.whole, test.since) if isinstance(test, Latest) else (test, None)
    entries = from_json(list[Provenance], model.trained_on, "A model's record of its training data")
    shared = [(count, entry) for entry in entries if (count := entry.shared_with(log, since))]
    if not shared:
        return None
    ends = [entry.edges[-1] for _, entry in shared if entry.edges]
    return Leak(max(count for count, _ in shared), max(ends, default=None))


def compare(model: SavedModel, against: Named, test: Dataset) -> Comparison:
    """Both models' AUCs on the targets of `test` that both predict."""
    return comparison(model, against, Evaluation(model, test, against.model, only_compare=True).run())


def comparison(model: SavedModel, against: Named, tallies: Tallies) -> Comparison:
    (own_auc, auc), (students, targets) = tallies.paired.aucs(), tallies.paired.counts()
    if own_auc is None or auc is None:
        raise InputError(
            f"{against.uri} and the model share too few skills: both predict only {targets:,} answers."
        )
    interval = tallies.paired.interval()
    return Comparison(
        model=against.uri,
        auc=auc,
        own_auc=own_auc,
        difference=own_auc - auc,
        interval=interval,
        targets=targets,
        students=students,
        left_out=LeftOut(*tallies.left_out.tolist()),
        better=interval is not None and interval[0] > 0,
        held_out_checked=all(
            each.trained_on and all(entry["responses"] for entry in each.trained_on)
            for each in (model, against.model)
        ),
    )
