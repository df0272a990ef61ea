"""Estimating how hard skills and questions are, with a Rasch model:

    P(correct) = sigmoid(student's ability + skill's logit - question's difficulty)

Each has a Gaussian prior, and each round is one Newton step, which needs only sums by id. Abilities are
worked out afresh as students stream past, so memory grows with the questions and not with the answers.
"""

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import FOLDS, Codes, Flags, Floats, Histories, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.core.loader import CHUNK, HistoryLoader
from kqn_dist.model.questions import HashIndex, Questions
from kqn_dist.ops.cpu.simd import LINE, WIDTH, load, pointer, prefetch, store

Sums = NDArray[np.float64]

ABILITY_PRECISION, SKILL_PRECISION, QUESTION_PRECISION = 1.0, 1.0, 1.5
VECTOR_RESPONSES = 100
"""A question with this many answers gets vectors of its own. With fewer, they would only overfit."""
MAX_VECTORS = 20_000
_INFORMATION = 0.2  # about what one answer adds to the precision of an estimate
_LONGEST_STEP = 1.5  # Newton's method overshoots from far away
_AHEAD = 16  # responses between asking for a row of a table and using it

# A row's columns are padded to a cache line, and computed together as vectors.
_COUNTS_IN = 1 - np.eye(FOLDS, LINE, dtype=np.float32)  # by fold: the columns that its answers count in


def estimate(students: HistoryLoader, skills: int, earlier: Questions | None = None) -> Questions:
    """The estimates for the students' questions, and for those of an `earlier` model.

    The earlier model's skills are our first. Its estimates count for the answers that it saw beyond
    those here: not at all if this log holds its log, and fully for a question that is not asked here.
    """
    hashes = np.zeros(1, np.uint64) if earlier is None else earlier.hashes
    for window in students.windows():
        hashes = np.sort(np.concatenate([hashes, window.columns.get("item", hashes)]))
        hashes = hashes[np.append(True, hashes[1:] != hashes[:-1])]  # `np.unique` takes ten times as long
    index = HashIndex(hashes)

    def numbered(histories: Histories) -> Histories:
        items = histories.columns.get("item", np.zeros(histories.responses, np.uint64))
        return histories.with_columns(item=index.find(items))

    students = students.map(numbered)
    skill_counts, counts, mean_logit = _count(students, skills, len(hashes))
    skill_prior = _Prior(mean_logit, SKILL_PRECISION, skills)
    question_prior, slots = _Prior(0.0, QUESTION_PRECISION, len(hashes)), np.zeros(len(hashes), np.int32)
    if earlier is not None:
        old, then = np.arange(len(earlier.skill_responses)), earlier.skill_responses
        more = skill_prior.inform(old, earlier.skill_logits[:, -1], then, skill_counts[old])
        skill_counts[old] += more.astype(np.int64)
        places, answers = index.find(earlier.hashes), earlier.responses[:, -1]
        more = question_prior.inform(places, -earlier.difficulties[:, -1], answers, counts[places, -1])
        counts[places] += more[:, None]
        slots[places] = earlier.slots

    common = np.flatnonzero((counts[:, -1] >= VECTOR_RESPONSES) & (slots == 0))
    common = common[np.argsort(-counts[common, -1], kind="stable")][: MAX_VECTORS - slots.max()]
    slots[common] = slots.max() + 1 + np.arange(len(common))
    skill_logits, easiness = _solve(students, skill_prior, question_prior)
    return Questions(skill_logits, skill_counts, hashes, -easiness, counts, slots)


def average_logits(known: Questions, histories: Histories) -> Floats:
    """An average student's logit on each response, by the estimates from all students."""
    logits: Floats = known.skill_logits[histories["skill"], -1]
    if "item" in histories.columns:
        logits -= known.difficulties[known.find(histories["item"]), -1]
    return logits


def _count(students: HistoryLoader, skills: int, questions: int) -> tuple[Ints, Floats, float]:
    """Each skill's responses; each question's attempts, in each column; and the logit of the mean answer."""
    by_skill, by_fold, correct = np.zeros(skills, np.int64), np.zeros((questions, FOLDS + 1), np.int64), 0
    for chunk in students:
        by_skill += np.bincount(chunk["skill"], minlength=skills)
        cells = chunk["item"].astype(np.int64) * (FOLDS + 1) + chunk["fold"]
        np.add.at(by_fold.ravel(), cells[chunk["start"]], 1)
        correct += int(np.count_nonzero(chunk["correct"]))
    by_fold[0] = 0  # the rows that name no question
    without_fold = (by_fold.sum(1, keepdims=True) - by_fold).astype(np.float32)
    return by_skill, without_fold, float(np.log((correct + 1) / (by_skill.sum() - correct + 1)))


def _solve(students: HistoryLoader, skills: _Prior, questions: _Prior) -> tuple[Floats, Floats]:
    """Each skill's logit and each question's easiness, in each column.

    Skills go first, so that a skill takes what its questions have in common.
    """
    logits, easiness = (np.repeat(p.mean, FOLDS + 1, 1).astype(np.float32) for p in (skills, questions))
    odds = [np.ones((len(values), LINE), np.float32) for values in (logits, easiness)]
    for values, padded in zip((logits, easiness), odds, strict=True):
        padded[:, : FOLDS + 1] = np.exp(values)
    for of_skills in (True, True, *(False, True, False, True, False) * (len(easiness) > 1)):
        values, prior, padded = (logits, skills, odds[0]) if of_skills else (easiness, questions, odds[1])
        sums = _sums(students, odds[0], odds[1], of_skills)
        _newton_step(values, sums, prior.mean[:, 0], prior.precision[:, 0])
        easiness[0] = 0
        padded[:, : FOLDS + 1] = np.exp(values)
    return logits, easiness


def _sums(students: HistoryLoader, skill_odds: Floats, question_odds: Floats, of_skills: bool) -> Sums:
    """For each skill or each question, the log-likelihood's slope and curvature in each column."""
    count, waiting = len(skill_odds if of_skills else question_odds), 0
    sums, recent = np.zeros((count, 2, FOLDS + 1)), np.zeros((count, 2, LINE), np.float32)
    for chunk in students:
        if waiting >= max(CHUNK, 8 * count):  # or float32 would lose small terms beside large sums
            sums += recent[..., : FOLDS + 1]
            recent[:], waiting = 0, 0
        answers = chunk["skill"], chunk["item"], chunk["correct"], shares_of(chunk["start"]), chunk["fold"]
        _add_sums(chunk.offsets, *answers, skill_odds, question_odds, of_skills, _COUNTS_IN, recent)
        waiting += chunk.responses
    sums += recent[..., : FOLDS + 1]
    return sums


class _Prior:
    def __init__(self, mean: float, precision: float, count: int) -> None:
        self.mean, self.precision = np.full((count, 1), mean), np.full((count, 1), precision)

    def inform(
        self, places: Ints | Codes, estimates: Floats, then: Ints | Floats, now: Ints | Floats
    ) -> Sums:
        """Lean on `estimates` from `then` answers, as far as those exceed `now`. Gives that excess."""
        excess: Sums = np.maximum(then - now, 0).astype(np.float64)
        self.mean[places, 0] += (estimates - self.mean[places, 0]) * excess / np.maximum(then, 1)
        self.precision[places, 0] += _INFORMATION * excess
        return excess


@compiled(error_model="numpy")
def _newton_step(values: Floats, sums: Sums, means: Sums, precisions: Sums) -> None:
    for row in range(len(values)):
        for column in range(FOLDS + 1):
            slope = sums[row, 0, column] - precisions[row] * (values[row, column] - means[row])
            step = slope / (sums[row, 1, column] + precisions[row])
            values[row, column] += min(max(step, -_LONGEST_STEP), _LONGEST_STEP)


@compiled(error_model="numpy")
def shares_of(starts: Flags) -> Floats:
    """Each response's share of its attempt: an attempt with n skills counts 1/n for each."""
    shares, opening = np.ones(len(starts), np.float32), 0
    for row in range(1, len(starts) + 1):
        if row == len(starts) or starts[row]:
            if row - opening > 1:
                shares[opening:row] = 1 / (row - opening)
            opening = row
    return shares


@compiled(error_model="numpy", fastmath={"reassoc", "contract"})
def abilities_of(offsets: Ints, odds: Floats, correct: Flags, shares: Floats, steps: int) -> Sums:
    """Each student's ability after `steps` Newton steps. `odds` are an average student's on each response."""
    abilities, one = np.zeros(len(offsets) - 1), np.float32(1)
    for student in range(len(abilities)):
        rows = slice(offsets[student], offsets[student + 1])
        average, right, share = odds[rows], correct[rows], shares[rows]
        for _ in range(steps):
            own, slope, curvature = np.float32(np.exp(abilities[student])), np.float32(0), np.float32(0)
            for row in range(len(average)):
                chance = one - one / (one + own * average[row])
                slope += share[row] * (np.float32(right[row]) - chance)
                curvature += share[row] * chance * (one - chance)
            step = (slope - ABILITY_PRECISION * abilities[student]) / (curvature + ABILITY_PRECISION)
            abilities[student] += min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
    return abilities


@compiled(error_model="numpy")
def _add_sums(
    offsets: Ints,
    skills: Codes,
    questions: Codes,
    correct: Flags,
    shares: Floats,
    folds: NDArray[np.uint8],
    skill_odds: Floats,
    question_odds: Floats,
    of_skills: bool,
    counts_in: Floats,
    sums: Floats,
) -> None:
    odds, targets = np.empty(len(skills), np.float32), skills if of_skills else questions
    for row in range(len(odds)):  # in a loop of its own, a large table's cache misses overlap
        odds[row] = skill_odds[skills[row], FOLDS] * question_odds[questions[row], FOLDS]
    by_skill, by_question, totals = pointer(skill_odds), pointer(question_odds), pointer(sums)
    for student, ability in enumerate(abilities_of(offsets, odds, correct, shares, 3)):
        own = np.exp(ability)
        for row in range(offsets[student], offsets[student + 1]):
            later = min(row + _AHEAD, len(odds) - 1)
            for last in (0, LINE - 1):  # a row may lie across two cache lines
                prefetch(by_question, LINE * questions[later] + last)
                prefetch(totals, 2 * (LINE * targets[later] + last))
            prefetch(totals, 2 * LINE * targets[later] + LINE)
            share = 1.0 if of_skills else shares[row]
            for lane in range(0, LINE, WIDTH):
                skill = load(by_skill, LINE * skills[row] + lane)
                chance = 1 - 1 / (1 + own * skill * load(by_question, LINE * questions[row] + lane))
                weight = share * load(pointer(counts_in), LINE * folds[row] + lane)
                place = 2 * LINE * targets[row] + lane
                store(totals, place, load(totals, place) + weight * (np.float32(correct[row]) - chance))
                store(totals, place + LINE, load(totals, place + LINE) + weight * chance * (1 - chance))
