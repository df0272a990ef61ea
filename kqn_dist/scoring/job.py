"""Scoring a population, a shard at a time. Shards are independent, and each leaves a receipt."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import xxhash

from kqn_dist.core.batch import Floats, Ints, last_rows, offsets_of
from kqn_dist.core.errors import InputError, KqnError
from kqn_dist.data import shards
from kqn_dist.data.dataset import Dataset, codes_in
from kqn_dist.data.model_input import is_timed
from kqn_dist.data.shards import Shard, part_name
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring import groups
from kqn_dist.scoring.carrying import Carrier
from kqn_dist.scoring.earlier import Earlier
from kqn_dist.scoring.mastery import Cohort
from kqn_dist.scoring.night import Night
from kqn_dist.scoring.options import ScoreOptions
from kqn_dist.scoring.passes import Advanced, Pass
from kqn_dist.scoring.receipts import Receipt, valid_receipts
from kqn_dist.scoring.results import SCORES, Counts, Manifest, Origin
from kqn_dist.scoring.scorer import Scorer, attempt_logits, choose_skills
from kqn_dist.scoring.states import States
from kqn_dist.scoring.tables import Tables
from kqn_dist.scoring.writing import SPREADSHEET_ROWS, write_table
from kqn_dist.storage.locations import Location
from kqn_dist.training import metrics

_AUC_LEVELS = 4096


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def origin_of(
    dataset: Dataset, content: str, model: SavedModel, options: ScoreOptions, earlier: Earlier | None
) -> Origin:
    request = _digest(content, model.digest, options.text)
    return Origin(request, _digest(dataset.summary.checksums), earlier.manifest.id if earlier else None)


@dataclass(frozen=True)
class Job:
    night: Night
    content: str
    model: SavedModel
    options: ScoreOptions
    out: Location

    def to(self, device: torch.device) -> Job:
        return replace(self, model=self.model.to(device))

    @property
    def origin(self) -> Origin:
        return origin_of(self.night.dataset, self.content, self.model, self.options, self.night.earlier)

    @property
    def key(self) -> str:
        """The same for runs that would write the same files, so that one can finish another's."""
        sources = self.night.dataset.summary.sources
        return _digest(SCORES.version, vars(self.origin), sources, bool(self._carrier.handed_on))

    @property
    def shards(self) -> int:
        return self._carrier.shards

    @property
    def effort(self) -> int:
        """Roughly, in responses through the network. Writing a row takes under a tenth of that."""
        history, carried = self.night.responses, self._same_model
        rows = history // 3 if self._carrier.handed_on else history  # reading is quicker
        rows += 0 if carried and self.options.changed_only else self._mastery_rows
        return (self.night.dataset.summary.responses if carried else history) + rows // 10

    @property
    def _same_model(self) -> bool:
        earlier = self.night.earlier
        return earlier is not None and earlier.manifest.model_digest == self.model.digest

    @cached_property
    def _carrier(self) -> Carrier:
        """With another model nobody is idle, and with groups everyone must be read."""
        earlier, reading = self.night.earlier, self.night.dataset.summary.reading
        layered = self.options.delta and self._same_model
        if layered and self.options.groups is None and earlier and earlier.can_hand_on(self.out, reading):
            return Carrier(self.night, layered, earlier)
        return Carrier(self.night, layered, None)

    @cached_property
    def _groups(self) -> groups.Groups | None:
        return None if self.options.groups is None else groups.Groups.of(self.options.groups)

    @property
    def _mastery_rows(self) -> int:
        return self.night.students * len(choose_skills(self.model, self.options.skills))

    @property
    def unknown_skills(self) -> list[str]:
        """The input's skills that the model lacks, the commonest first."""
        skills, responses = self.night.skills, np.array(self.night.dataset.skills.responses, np.int64)
        unknown = np.flatnonzero((codes_in(skills, self.model.skill_ids) < 0) & (responses > 0))
        return list(dict.fromkeys(skills[i] for i in unknown[np.argsort(-responses[unknown], kind="stable")]))

    def check(self) -> None:
        options, dataset, earlier = self.options, self.night.dataset, self.night.earlier
        if earlier is None:
            dataset.unknown_responses(self.model.skill_ids)
        elif not self._same_model:
            self._check_new_model(earlier)
        Tables(self._scorer(), options)
        questions = self.night.students * min(options.recommend_items, len(self.model.items))
        rows = max(self._mastery_rows, questions, dataset.summary.responses * options.predictions)
        if options.file_format == "csv" and rows > SPREADSHEET_ROWS:
            raise InputError(
                f"A table could have {rows:,} rows, and a spreadsheet opens {SPREADSHEET_ROWS:,}. "
                "Leave out --format csv, or limit --skills."
            )

    def _scorer(self) -> Scorer:
        return Scorer(self.model, self.night.vocabulary, is_timed(self.night.dataset), self.options.as_of)

    def _check_new_model(self, earlier: Earlier) -> None:
        """A night may be all of a new unit. A model that does not know the history either is a mistake."""
        knows_input = len(self.unknown_skills) < self.night.dataset.summary.skills / 2
        if not knows_input and (codes_in(earlier.skills, self.model.skill_ids) < 0).mean() > 0.5:
            raise InputError(
                f"The model has not seen most of the skills in {earlier.folder.shown} (--from). Those look "
                f"like '{earlier.skills[0]}', and its own like '{self.model.skill_ids[0]}'. "
                "Is it the wrong model?"
            )

    def missing(self, draft: Location, scratch: Location) -> list[int]:
        done = {index for index, _ in valid_receipts(draft, scratch, self.shards)}
        return [index for index in range(self.shards) if index not in done]

    def score_shard(self, draft: Location, scratch: Location, index: int) -> int:
        """Write one shard's tables, and then its receipt."""
        options, scorer = self.options, self._scorer()
        buckets, size = shards.buckets_of_shard(index, self.shards), self.model.weights.state_size
        work = self.night.plan(buckets, size, self._same_model, everyone=not self._carrier.handed_on)
        tables = []

        def write(table: str, content: Callable[[], Iterator[Any]]) -> None:
            tables.append(f"{table}/{part_name(index)}.{options.file_format}")
            write_table(draft / tables[-1], content)

        states, news, logits, attempts_before = _advance(scorer, work)
        advanced = Advanced(work, scorer.cells(states))
        fresh = news.rows["fresh"].to_numpy()
        if options.predictions:
            table = scorer.predictions(news, logits, self.night.dataset.summary, attempts_before)
            write("predictions", lambda: iter([table if fresh.all() else table.filter(fresh)]))

        @cache
        def everyone() -> Cohort:
            histories, cells = advanced.everyone
            return scorer.cohort(histories, States.from_arrow(cells, size) if work.is_idle.any() else states)

        asked = Tables(scorer, options)
        shown = scorer.cohort(work.active, states) if options.changed_only else everyone()
        for name in asked.names:
            write(name, partial(asked.parts, name, shown))
        sums = []
        if self._groups is not None:
            members = self._groups.members_among(everyone().students)
            tables.append(groups.write_members(draft, index, members))
            sums.append(groups.write_sums(scratch, index, members, asked.blocks(everyone())))

        totals, checksums = self._carrier.write_shard(draft, index, scorer, advanced)
        unknown = int(np.isnan(logits[fresh]).sum())
        counts = work.counts + totals + Counts(responses=int(fresh.sum()), unknown_skill_responses=unknown)
        histogram = _histogram(news, logits, attempts_before)
        Receipt(counts, checksums, histogram, [*tables, *checksums], sums).write(scratch, index)
        return index

    def finish(self, draft: Location, scratch: Location, model_uri: str) -> Manifest:
        """Write what spans the shards."""
        night, earlier = self.night, self.night.earlier
        counts, checksums = self._carrier.finish(draft)
        histogram, finished = np.zeros(2 * _AUC_LEVELS), 0
        for _, receipt in valid_receipts(draft, scratch, self.shards):
            counts, finished = counts + receipt.counts, finished + 1
            checksums |= receipt.checksums
            histogram += receipt.histogram
        if finished < self.shards:
            raise KqnError(f"Files have vanished from {draft.shown}. Run the command again.")
        asked = Tables(self._scorer(), self.options)
        if self._groups is not None:
            means = self._groups.means(scratch, self.shards, asked.columns)
            write_table(draft / f"groups/{part_name(0)}.{self.options.file_format}", lambda: iter([means]))
        auc = metrics.histogram_auc(histogram)
        return Manifest(
            id=self.key,
            model=model_uri,
            model_digest=self.model.digest,
            counts=counts,
            auc=None if np.isnan(auc) else float(auc),
            changed_only=self.options.changed_only,
            shards=self.shards,
            has_student_ids=night.dataset.summary.has_student_ids,
            inputs=list(dict.fromkeys([*(earlier.inputs if earlier else ()), self.content])),
            checksums=checksums,
            reading=night.dataset.summary.reading,
            restarts=night.continuation.settled,
            origin=self.origin,
            former_inputs=earlier.former_inputs if earlier else [],
            unknown_skills=self.unknown_skills,
            notices=[*night.notices, *asked.notices],
            older_shards=self._carrier.older_shards,
            sizes={name: size for name, size in sorted(draft.sizes().items()) if not name.endswith(".part")},
        )


def _advance(scorer: Scorer, work: Pass) -> tuple[States, Shard, Floats, Ints]:
    """Bring the states of the active students up to date.

    Gives those, last rows of each that hold all the fresh ones, their logits, and the attempts before.
    """
    histories, unseen = work.active.histories, work.active.lengths - work.done
    logits, states = scorer.advance(work.active.ends(unseen), work.start)
    # Only the rows that both the model's pass and the news cover can be fresh.
    lengths = np.minimum(unseen, work.news.lengths)
    counted = offsets_of(histories["start"])
    attempts_before = counted[histories.offsets[1:] - lengths] - counted[histories.offsets[:-1]]
    return states, work.news.ends(lengths), logits[last_rows(offsets_of(unseen), lengths)], attempts_before


def _histogram(news: Shard, logits: Floats, attempts_before: Ints) -> list[int]:
    """Fresh attempts, but for each student's first, by probability and answer."""
    histories = news.histories
    chosen = news.rows["fresh"].to_numpy().copy()
    chosen[histories.offsets[:-1][(attempts_before == 0) & (histories.lengths > 0)]] = False
    pooled = attempt_logits(histories, logits)
    chosen = chosen[histories["start"]] & ~np.isnan(pooled)
    levels = np.minimum(
        (metrics.probabilities(pooled[chosen]) * _AUC_LEVELS).astype(np.int32), _AUC_LEVELS - 1
    )
    cells = 2 * levels + histories["correct"][histories["start"]][chosen]
    return [int(count) for count in np.bincount(cells, minlength=2 * _AUC_LEVELS)]
