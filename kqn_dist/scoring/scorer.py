"""A model, asked about the students of a shard."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from kqn_dist.core.batch import Codes, Flags, Floats, Histories, Ints, offsets_of, rows_of
from kqn_dist.core.devices import to_device
from kqn_dist.core.errors import InputError
from kqn_dist.core.jit import compiled
from kqn_dist.data import moments
from kqn_dist.data.dataset import codes_in
from kqn_dist.data.joining import log_columns
from kqn_dist.data.model_input import with_context
from kqn_dist.data.shards import Shard
from kqn_dist.data.summary import Summary
from kqn_dist.model.features import NO_TIME
from kqn_dist.model.mastery import Readout, mastery_logits
from kqn_dist.model.network import State
from kqn_dist.model.records import Records
from kqn_dist.model.saved import SavedModel
from kqn_dist.model.targets import Queries, pool
from kqn_dist.scoring.mastery import Block, Cohort, Columns, coded, complete_table
from kqn_dist.scoring.practice import Practice, Thresholds
from kqn_dist.scoring.states import States, first_numbers, mark_of
from kqn_dist.training.metrics import probabilities

_CELLS = 2**20  # students times skills held at once
_CHUNK = 2**13  # responses to a pass and a thread: their features stay in its cache
_SIDE_BY_SIDE = 24  # students: a step of fewer is slow


def choose_skills(model: SavedModel, wanted: Sequence[str] | None) -> Codes:
    """The model's codes of `wanted`, or of all its skills."""
    if wanted is None:
        return np.arange(len(model.skill_ids), dtype=np.int32)
    wanted = list(dict.fromkeys(wanted))
    codes = codes_in(wanted, model.skill_ids)
    if not wanted:
        raise InputError("The list of skills is empty.")
    if (codes < 0).any():
        raise InputError(
            f"The model has no skill '{wanted[codes.argmin()]}'. Its first is '{model.skill_ids[0]}'."
        )
    return codes


class Scorer:
    """For shards whose skill codes index `vocabulary`. Skills that the model lacks are skipped.

    If they are `timed`, their order is in seconds. Mastery is `as_of` such a time, or of each last answer.
    """

    def __init__(
        self, model: SavedModel, vocabulary: Sequence[str], timed: bool = False, as_of: int | None = None
    ) -> None:
        self.model, self._vocabulary, self._timed, self._as_of = model, vocabulary, timed, as_of
        self._codes, self._tables = codes_in(vocabulary, model.skill_ids), model.network.freeze()
        if as_of is not None and not timed:
            raise InputError("--as-of needs a log with real times, to know how long ago each answer was.")
        if as_of is not None and not model.knows_breaks:
            raise InputError(
                "--as-of needs a model that knows breaks: train the default recipe on a log with times."
            )

    def histories(self, shard: Shard) -> Histories:
        """A shard as the model reads it."""
        whole = shard.histories if self.model.questions is None else with_context(shard, self._timed)
        return self.model.annotate(whole.recode(self._codes))

    def logits(self, shard: Shard) -> Floats:
        """Each response's logit from before its block, or NaN if its skill is unknown."""
        return self._run(shard, None, predict=True, final=False)[0]

    def states(self, shard: Shard) -> States:
        """Each student's final state."""
        return self._run(shard, None, predict=False, final=True)[1]

    def advance(self, shard: Shard, states: States | None = None) -> tuple[Floats, States]:
        """`logits` and `states` in one pass, from `states` on, which must stand before a block."""
        return self._run(shard, states, predict=True, final=True)

    @torch.no_grad()
    def _run(self, shard: Shard, states: States | None, predict: bool, final: bool) -> tuple[Floats, States]:
        known, network = self.histories(shard), self.model.network

        def run(some: Histories, before: States | None) -> tuple[Floats, States]:
            start = State(to_device(before.recurrent, network.device), before.records) if before else None
            queries = Queries.own(some) if predict else Queries.none()
            logits, (h, records) = network(some, queries, start, final=final)
            return logits.cpu().numpy(), States(h.cpu().numpy(), records or Records.blank(len(some)))

        groups = _similar_lengths(known.lengths, network.device) if network.context else []
        if len(groups) < 2:
            answers, ends = run(known, states)
        else:
            answers, parts = np.empty(known.responses * predict, np.float32), []
            for students in groups:
                offsets, rows = rows_of(known.offsets, students)
                some = Histories(offsets, {name: column.take(rows) for name, column in known.columns.items()})
                answers[rows if predict else slice(0)], part = run(some, states and states.take(students))
                parts.append(part)
            ends = States.join(parts).take(np.argsort(np.concatenate(groups)))
        if predict and known.responses < len(shard.rows):
            answers, present = np.full(len(shard.rows), np.nan, np.float32), answers
            answers[self._codes[shard.histories["skill"]] >= 0] = present
        return answers, ends

    def students(self, shard: Shard) -> pl.DataFrame:
        """`student_id`, and `from_starting_state`: whether the model knows none of their skills."""
        blank = np.zeros(len(shard.students), np.bool_)
        if (self._codes < 0).any():
            known = offsets_of(self._codes[shard.rows["skill"].to_numpy()] >= 0)
            blank = np.diff(known[offsets_of(shard.lengths)]) == 0
        return shard.students.select("student_id", from_starting_state=blank)

    @torch.no_grad()
    def knowledge(self, cells: Any) -> Floats:
        """The `knowledge_state` column."""
        network = self.model.network
        h = to_device(first_numbers(cells, self.model.weights.hidden), network.device)
        return np.asarray(network.knowledge(h).cpu().numpy())

    def cells(self, states: States) -> Any:
        """The `recurrent_state` column."""
        return states.to_arrow(mark_of(self.model.digest))

    def cohort(self, shard: Shard, states: States) -> Cohort:
        """The students of whom these are the whole histories, and the final states."""
        histories = shard.histories
        if self._timed and "order" in shard.rows:
            histories = histories.with_columns(time=shard.rows["order"].to_numpy())
        practice = Practice.of(histories.recode(self._codes), len(self.model.skill_ids))
        return Cohort(self.students(shard), states, practice)

    def blocks(self, cohort: Cohort, skills: Codes, thresholds: Thresholds) -> Iterator[Block]:
        """Every student's probability of each of the model's `skills`.

        There is always a block, if only an empty one.
        """
        self._check_as_of(cohort.practice)
        readout, hidden = Readout.of(self._tables, skills), self.model.weights.hidden
        columns, count = Columns.of(self.model, skills, thresholds), len(cohort.students)
        step, now = max(1, _CELLS // len(skills)), NO_TIME if self._as_of is None else self._as_of
        for first in range(0, max(count, 1), step):
            some = cohort.span(first, min(first + step, count))
            logits = mastery_logits(readout, *some.states.operands(hidden), now)
            yield Block(some, columns, torch.from_numpy(logits).sigmoid_().numpy(), thresholds)

    def _check_as_of(self, practice: Practice | None) -> None:
        """A day's grace allows for a date without its time, and for clocks and time zones that differ."""
        if self._as_of is None or practice is None:
            return
        if (latest := int(practice.time.max(initial=NO_TIME))) > self._as_of + 86_400:
            raise InputError(
                f"--as-of {moments.to_text(self._as_of)} lies before an answer of {moments.to_text(latest)}. "
                "It looks forward only: for an earlier time, score the log up to that time."
            )

    def predictions(
        self,
        shard: Shard,
        logits: Floats,
        summary: Summary,
        attempts_before: Ints | None = None,
    ) -> Any:
        """An Arrow table: a row a response, with the columns of the log (`summary`) that lead back to it."""
        histories, rows = shard.histories, shard.rows
        before = np.zeros(len(histories), np.int64) if attempts_before is None else attempts_before
        owners, positions = _places(histories.offsets, histories["start"], before)
        probability = pooled = pa.array(probabilities(logits), from_pandas=True)  # which makes NaN null
        if not histories["start"].all():
            each = probabilities(attempt_logits(histories, logits))
            pooled = pa.array(each[histories["start"].cumsum() - 1], from_pandas=True)
        sources = rows["source"].to_numpy() if len(summary.sources) > 1 else np.zeros(len(rows), np.int32)
        columns = {
            "student_id": coded(owners, shard.students["student_id"].to_arrow()),
            "position": positions,
            "skill_id": coded(histories["skill"], pa.array(self._vocabulary, pa.string())),
            "correct": histories["correct"].view(np.int8),
            "probability": probability,
            "attempt_probability": pooled,
            "source": coded(sources, pa.array(summary.sources, pa.string())),
            "line": rows["line"].cast(pl.Int64).to_arrow(),
        }
        for name, values in log_columns(rows, summary.reading).items():
            columns[f"log_{name}" if name in columns else name] = values.to_arrow()
        return complete_table(
            columns, but=columns.keys() - {"student_id", "position", "skill_id", "correct", "source"}
        )


def _similar_lengths(lengths: Ints, device: torch.device) -> list[Ints]:
    """The students of each pass. With histories of one length, all steps of a pass have a full batch."""
    size = _CHUNK * (torch.get_num_threads() if device.type == "cpu" else 32)
    order = np.argsort(lengths, kind="stable")
    # A long history counts for less, so that several run side by side, within 32 times the memory.
    passes = np.clip(_CHUNK // _SIDE_BY_SIDE, lengths[order] // 32, lengths[order]).cumsum() // size
    return np.split(order, np.flatnonzero(np.diff(passes)) + 1)


@compiled()
def _places(offsets: Ints, starts: Flags, attempts_before: Ints) -> tuple[Codes, Ints]:
    """Each response's student, and the place of its attempt in that student's history."""
    owners, positions = np.empty(len(starts), np.int32), np.empty(len(starts), np.int64)
    for student, attempts in enumerate(attempts_before):
        for response in range(offsets[student], offsets[student + 1]):
            attempts += starts[response]
            owners[response], positions[response] = student, attempts - 1
    return owners, positions


def attempt_logits(histories: Histories, logits: Floats) -> Floats:
    """The mean of each attempt's known logits, or NaN if it has none."""
    if histories["start"].all():
        return logits
    attempt_of, known = histories["start"].cumsum() - 1, ~np.isnan(logits)
    with np.errstate(divide="ignore", invalid="ignore"):  # an attempt with no known skill gets 0 / 0
        shares = (known / np.bincount(attempt_of, known)[attempt_of]).astype(np.float32)
    return pool(torch.from_numpy(np.nan_to_num(logits)), attempt_of, shares, attempt_of[-1] + 1).numpy()
