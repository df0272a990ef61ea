"""Which questions a student should answer next.

A question's logit is roughly its skill's, less its difficulty. That gives a short list from each of the
student's best skills, and only those questions are put to the network.
"""

from typing import Any

import numpy as np
import polars as pl

from kqn_dist.core.batch import Codes, Floats, Ints, offsets_of, ranges
from kqn_dist.core.errors import InputError
from kqn_dist.core.jit import compiled
from kqn_dist.data.dataset import codes_in
from kqn_dist.data.model_input import item_hashes
from kqn_dist.model.features import NO_TIME, RECENT, recent_attempt
from kqn_dist.model.mastery import Asked, Readout, question_logits
from kqn_dist.model.questions import keys_of
from kqn_dist.model.records import student_part
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring.mastery import Block, coded, complete_table
from kqn_dist.scoring.recommending import Priorities, Recommender
from kqn_dist.scoring.states import States
from kqn_dist.training.metrics import probabilities

SKILLS = 3
"""Questions come from this many skills, unless a number of skills is asked for too."""

_SPARE = 3  # questions on a skill's short list beyond those that are asked for
_LISTED = 2**17  # questions on the short lists that are held at once


class QuestionBank:
    """The questions that a model knows, by skill and then by difficulty."""

    def __init__(self, model: SavedModel) -> None:
        if (known := model.questions) is None or not len(model.items):
            raise InputError(
                "--recommend-items needs a model that knows questions: train the default recipe on a log "
                "with item ids."
            )
        items, self._hidden = pl.DataFrame(model.items), model.weights.hidden
        self._readout = Readout.of(model.network.freeze())
        hashes, listed = item_hashes(items["item_id"]), items["skill_ids"].explode()
        numbers, ids = known.find(hashes), listed.unique().to_list()
        self._ids, self._keys, self._slots = items["item_id"], keys_of(hashes), known.slots[numbers]
        self._difficulty, self._evidence = known.difficulties[numbers, -1], known.responses[numbers, -1]
        self._offsets = offsets_of(items["skill_ids"].list.len().to_numpy())
        self._skills = np.array(listed.replace_strict(ids, codes_in(ids, model.skill_ids)), np.int32)
        owners = np.repeat(np.arange(len(items), dtype=np.int32), np.diff(self._offsets))
        order = owners[np.lexsort((self._difficulty[owners], self._skills))]
        firsts = offsets_of(np.bincount(self._skills, minlength=len(model.skill_ids)))
        self._by_skill = firsts, order, self._difficulty[order], self._keys

    def recommend(
        self, block: Block, recommender: Recommender, count: int, skills: int, as_of: int | None
    ) -> Any:
        """The `item_recommendations` table: `count` questions for each student, from their best `skills`."""
        priorities, states = recommender.priorities(block), block.cohort.states
        count, skills = min(count, len(self._ids)), min(skills, priorities.shape[1])
        goal = -np.log(1 / np.clip(recommender.target, 1e-6, 1 - 1e-6) - 1)  # the target's logit
        recent = min(RECENT, max(len(self._ids) // 2, 1))  # a small bank must not run out
        step, parts = max(1, _LISTED // (skills * (count + _SPARE))), []
        for first in range(0, max(len(states), 1), step):
            some, rows = states.span(first, first + step), slice(first, first + step)
            owners, items, columns = _short_lists(
                (priorities[rows], block.probability[rows], block.columns.codes),
                (some.records.offsets, some.records.values),
                self._by_skill,
                goal,
                (count, skills, recent),
            )
            chances = self._chances(some, owners, items, NO_TIME if as_of is None else as_of)
            order = np.argsort(2.0 * owners + np.abs(chances - recommender.target), kind="stable")
            ranks = (np.arange(len(owners)) - np.searchsorted(owners, owners) + 1).astype(np.int32)
            kept = order[ranks <= count]
            parts.append(
                (owners[kept] + first, ranks[ranks <= count], items[kept], columns[kept], chances[kept])
            )
        owners, ranks, items, columns, chances = map(np.concatenate, zip(*parts, strict=True))
        return complete_table(
            {
                "student_id": block.student_ids(owners),
                "rank": ranks,
                "item_id": self._ids.gather(items).to_arrow(),
                "skill_id": coded(columns, block.columns.ids),
                "probability": chances,
            }
        )

    def _chances(self, states: States, owners: Codes, items: Codes, now: int) -> Floats:
        """As `Student.probability` gives them: from the mean logit of all of a question's skills."""
        lengths = self._offsets[items + 1] - self._offsets[items]
        skills, each = self._skills[ranges(self._offsets[items], lengths)], np.repeat(items, lengths)
        keys, difficulty, evidence = self._keys[each], self._difficulty[each], self._evidence[each]
        asked = Asked(np.repeat(owners, lengths), skills, keys, difficulty, evidence, self._slots[each])
        logits = question_logits(self._readout, *states.operands(self._hidden), now, asked)
        sums = np.bincount(np.repeat(np.arange(len(items)), lengths), logits, len(items))
        return probabilities((sums / lengths).astype(np.float32))


@compiled(error_model="numpy")
def _short_lists(
    block: tuple[Priorities, Floats, Codes],
    records: tuple[Ints, Floats],
    bank: tuple[Ints, Codes, Floats, Codes],
    goal: float,
    sizes: tuple[int, int, int],
) -> tuple[Codes, Codes, Codes]:
    """The student, question and column of each entry. Further skills serve where the best have too few."""
    (priorities, probability, codes), (offsets, values) = block, records
    (firsts, questions, difficulties, keys), (count, skills, recent) = bank, sizes
    most = len(priorities) * (skills + 1) * (count + _SPARE)
    owners, items, columns = np.empty(most, np.int32), np.empty(most, np.int32), np.empty(most, np.int32)
    listed_for, answered, total = np.full(len(keys), -1, np.int32), np.empty(recent, np.int32), 0
    for student, row in enumerate(priorities):
        record, start, used = student_part(offsets, values, student), total, 0
        for back in range(recent):
            answered[back] = recent_attempt(record, back) >> 1
        for _ in range(len(row)):
            column = row.argmax()
            if row[column] == -np.inf or (used >= skills and total - start >= count):
                break
            first, end, chance = (
                firsts[codes[column]],
                firsts[codes[column] + 1],
                probability[student, column],
            )
            ideal = np.log(chance / (1 - chance)) - goal
            high = first + np.searchsorted(difficulties[first:end], ideal)
            low, full = high - 1, total + (count + _SPARE if used < skills else count - (total - start))
            while total < full and (low >= first or high < end):
                if high == end or (low >= first and ideal - difficulties[low] < difficulties[high] - ideal):
                    item, low = questions[low], low - 1
                else:
                    item, high = questions[high], high + 1
                if listed_for[item] != student and keys[item] not in answered:
                    listed_for[item], owners[total], items[total], columns[total] = (
                        student,
                        student,
                        item,
                        column,
                    )
                    total += 1
            row[column], used = -np.inf, used + 1
    return owners[:total], items[:total], columns[:total]
