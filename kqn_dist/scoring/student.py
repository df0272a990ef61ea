"""One student, updated answer by answer in microseconds: NumPy and compiled steps, on the CPU."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from kqn_dist.core.batch import Codes, Floats, tokens_of
from kqn_dist.core.errors import InputError
from kqn_dist.core.forking import avoid_inherited_threads
from kqn_dist.core.jit import compiled
from kqn_dist.data import model_input, moments
from kqn_dist.data.moments import Moment
from kqn_dist.data.reading.cells import as_seen
from kqn_dist.data.reading.sources import natural
from kqn_dist.model import records
from kqn_dist.model.context import input_rows_of
from kqn_dist.model.features import NO_TIME
from kqn_dist.model.mastery import Asked, Readout, mastery_logits, question_logits
from kqn_dist.model.questions import keys_of
from kqn_dist.model.saved import SavedModel
from kqn_dist.ops.cpu import kernels
from kqn_dist.ops.cpu.fused import Stepper
from kqn_dist.scoring.states import MARK_SIZE, mark_of

Id = str | int | float
Skills = Id | Iterable[Id]


def id_text(value: object) -> str:
    """An id as a table would give it: without surrounding spaces, and 7.0 as 7."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


class Question(NamedTuple):
    key: np.int32 = np.int32(0)
    difficulty: np.float32 = np.float32(0)
    evidence: np.float32 = np.float32(0)
    slot: np.int32 = np.int32(0)


class LiveModel:
    """A model's tables, ready for single students. All of its students share them."""

    def __init__(self, saved: SavedModel) -> None:
        avoid_inherited_threads()
        self.saved = saved.to(torch.device("cpu"))
        tables, context = self.saved.network.freeze(), self.saved.network.context
        self.stepper, self.readout = Stepper(tables.weights), Readout.of(tables)
        self.priors = np.empty(0, np.float32) if context is None else context.host_priors
        self.mark = mark_of(saved.digest)
        self.question = lru_cache(maxsize=2**16, typed=True)(self._question)
        self._one_skill = lru_cache(maxsize=2**16, typed=True)(self._attempt)
        self._codes = {as_seen(skill): code for code, skill in enumerate(saved.skill_ids)}

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveModel, (self.saved,)

    def __deepcopy__(self, _: object) -> LiveModel:
        return self

    def attempt(self, skills: Skills) -> Codes:
        """Those of an attempt's skills that the model knows, in a log's order. The array may be shared."""
        if isinstance(skills, str) or not isinstance(skills, Iterable):
            return self._one_skill(skills)
        return self._attempt(*skills)

    def _attempt(self, *skills: Id) -> Codes:
        known = self._codes.keys() & {as_seen(id_text(skill)) for skill in skills}
        return np.array([self._codes[skill] for skill in sorted(known, key=natural)], np.int32)

    def _question(self, item: Id | None) -> Question:
        if (known := self.saved.questions) is None or item is None:
            return Question()
        hashes = model_input.item_hashes([id_text(item)])
        (number,) = known.find(hashes)
        return Question(
            keys_of(hashes)[0],
            known.difficulties[number, -1],
            known.responses[number, -1],
            known.slots[number],
        )


class Student:
    """One student, updated answer by answer. A copy, or a pickle, carries on by itself.

    An `item` is a question's id; without one, or if the model has not seen it, the question is a typical
    one. A `time` is a datetime, ISO text, or a number as in a log; without one, no time has passed.
    """

    def __init__(self, model: LiveModel, state: Floats | bytes | None) -> None:
        self._model = model
        self._row, self._recurrent = model.stepper.new_row()
        self._h, self._record = self._recurrent[:1], np.empty(0, np.float32)
        if state is not None:
            recurrent, self._record = split_state(model.saved, state)
            self._recurrent[:] = recurrent.reshape(self._recurrent.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Student, (self._model, self.state)

    @property
    def state(self) -> Floats:
        return np.concatenate([self._recurrent.ravel(), self._model.mark, self._record])

    def update(
        self, skills: Skills, correct: bool | int, item: Id | None = None, time: Moment | None = None
    ) -> int:
        """Take in one attempt. Gives the number of its skills that the model knows; it skips others."""
        if correct not in (0, 1):
            raise InputError(f"An answer is true or false, not {correct!r}.")
        model, now, right = self._model, _seconds(time), bool(correct)
        codes, (inputs, panels, bias) = model.attempt(skills), model.stepper.operands
        key, difficulty, _, slot = model.question(item)
        self._record = _advance(
            inputs,
            panels,
            bias,
            model.priors,
            self._row,
            self._record,
            codes,
            right,
            now,
            key,
            difficulty,
            slot,
        )
        return len(codes)

    def probabilities(self, time: Moment | None = None) -> Floats:
        """Of a typical question of every skill, in the order of `Model.skill_ids`."""
        return _probabilities(*self._model.readout, self._h, self._record, _seconds(time))

    def probability(self, skills: Skills, item: Id | None = None, time: Moment | None = None) -> float | None:
        """Of a correct next attempt at a skill or a set of skills. None if the model knows none."""
        model, now = self._model, _seconds(time)
        if not len(codes := model.attempt(skills)):
            return None
        question: list[Any] = [np.array([value] * len(codes)) for value in model.question(item)]
        asked = Asked(np.zeros(len(codes), np.int32), codes, *question)
        offsets = np.array([0, len(self._record)])
        logits = question_logits(model.readout, self._h, offsets, self._record, now, asked)
        return float(expit(sum(logits.tolist()) / len(codes)))


# Entering compiled code costs more than the arithmetic. So a method enters once, and passes no tuples.
@compiled()
def _advance(
    inputs: Floats,
    panels: Floats,
    bias: Floats,
    priors: Floats,
    row: Floats,
    record: Floats,
    codes: Codes,
    correct: bool,
    time: int,
    key: np.int32,
    difficulty: np.float32,
    slot: np.int32,
) -> Floats:
    """Take an attempt into `row`, and give the record after it. A model without `priors` keeps none."""
    tokens = tokens_of(codes, np.full(len(codes), correct))
    if len(priors):
        record, features = records.absorb_attempt(record, codes, correct, time, key, priors, difficulty)
        rows, coefficients = input_rows_of(tokens, np.full(len(codes), slot), features, len(priors))
    else:
        rows, coefficients = tokens.reshape(-1, 1), np.empty((0, 0), np.float32)
    kernels.step(inputs, panels, bias, row, rows, coefficients)
    return record


@compiled(error_model="numpy")
def _probabilities(
    rows: Floats,
    panels: Floats,
    features: Floats,
    skill_rows: Floats,
    question_rows: Floats,
    column_of: Codes,
    h: Floats,
    record: Floats,
    now: int,
) -> Floats:
    readout, one = Readout(rows, panels, features, skill_rows, question_rows, column_of), np.float32(1)
    chances: Floats = mastery_logits(readout, h, np.array([0, len(record)]), record, now)[0]
    for skill, logit in enumerate(chances):
        chances[skill] = one / (one + np.exp(-logit))
    return chances


def split_state(model: SavedModel, state: Floats | bytes) -> tuple[Floats, Floats]:
    """The RNN's state and the record, once a state from outside has proved sound and to be the model's."""
    size, damaged = (
        model.weights.state_size,
        InputError("That state is damaged, or belongs to a model of another size."),
    )
    try:
        values = np.array(np.frombuffer(state, "<f4") if isinstance(state, bytes) else state, "<f4").ravel()
    except ValueError, TypeError:
        raise damaged from None
    bare = len(values) == size and model.format == 1  # such a model's states had no mark
    mark, record = values[size : size + MARK_SIZE], values[size + MARK_SIZE :]
    if not bare and len(mark) == MARK_SIZE and not np.array_equal(mark, mark_of(model.digest)):
        raise InputError("That state belongs to another model. Score the student's history with this one.")
    skills = 0 if model.questions is None else len(model.skill_ids)
    if not (
        (bare or len(mark) == MARK_SIZE) and np.isfinite(values).all() and records.is_sound(record, skills)
    ):
        raise damaged
    return values[:size], record


def _seconds(time: Moment | None) -> int:
    return NO_TIME if time is None else moments.to_seconds(time, "time")
