"""A request to a served model: new answers, and perhaps the states that they carry on.

It takes the path of batch scoring, so both read, group and score rows alike.
"""

import base64
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from kqn_dist.core.batch import offsets_of
from kqn_dist.core.errors import InputError
from kqn_dist.core.forking import claim_threads
from kqn_dist.data import moments
from kqn_dist.data.arrays import plain_frame
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.model_input import is_timed
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.cells import as_seen
from kqn_dist.data.reading.layouts import GENERIC
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.model.features import NO_TIME
from kqn_dist.model.records import Records
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring.mastery import Cohort
from kqn_dist.scoring.model import Model
from kqn_dist.scoring.options import ScoreOptions
from kqn_dist.scoring.practice import Practice
from kqn_dist.scoring.scorer import Scorer
from kqn_dist.scoring.states import States
from kqn_dist.scoring.student import id_text, split_state
from kqn_dist.scoring.tables import Tables

STATE_COLUMNS = ("state", "recurrent_state")
OUTPUTS = ("mastery", "predictions", "recommendations", "item_recommendations", "students")

_SUPERSEDED = ("duplicate", "regraded")  # rows that another row of the request stands for
_ID_COLUMNS = {"student_id", "skill_id"}.union(*(GENERIC.columns[r] for r in ("item", "attempt", "bundle")))


@dataclass(frozen=True)
class Call:
    """The parameters of a request: see docs/python.md."""

    output: str | None
    options: ScoreOptions
    reading: ReadOptions
    skip_unknown_skills: bool = False


def answer(model: Model, rows: Any, call: Call) -> Any:
    """The reply to the pandas frame `rows`, as another one."""
    claim_threads()
    _check_ids(rows)
    carried = [name for name in STATE_COLUMNS if name in rows]
    output, options = call.output or ("students" if carried else "mastery"), call.options
    if output not in OUTPUTS:
        raise InputError(f"output must be one of {', '.join(OUTPUTS)}, not '{output}'.")
    if carried:
        if output == "predictions":
            raise InputError("Predictions need whole histories, so leave out the state.")
        scorer, cohort = _carry_on(model.saved, rows, carried, call)
    else:
        dataset, scorer = _read(model.saved, rows, call)
        shard = dataset.shard(0)
        if output == "predictions":
            return _to_pandas(plain_frame(scorer.predictions(shard, scorer.logits(shard), dataset.summary)))
        cohort = scorer.cohort(shard, scorer.states(shard))
    tables = Tables(scorer, options, model.question_bank if options.recommend_items else None)
    if output == "students":
        return _students(scorer, cohort, tables)
    if output not in tables.names:
        needed = "recommend" if output == "recommendations" else "recommend_items"
        raise InputError(f"The output {output} needs the parameter {needed}.")
    if unused := set(tables.names) - {"mastery", output}:
        raise InputError(f"To get recommendations, set output to {min(unused)} or students.")
    return _to_pandas(_whole(tables, output, cohort))


def _check_ids(rows: Any) -> None:
    """pandas makes floats of whole numbers that stand beside a null, and large ones then run together."""
    for name in sorted(_ID_COLUMNS.intersection(rows.columns)):
        if rows[name].dtype.kind == "f" and (rows[name].abs() >= 2**53).any():
            raise InputError(
                f"{name} has large numbers beside a null or a fraction, and they have lost digits. "
                "Send ids as strings."
            )


def _read(model: SavedModel, rows: Any, call: Call) -> tuple[Dataset, Scorer]:
    """A caller sees no summary of what was left out, so whatever would be is refused."""
    dataset = read_log(rows, call.reading)
    summary = dataset.summary
    for reason, count in summary.dropped.items():
        if reason not in _SUPERSEDED:
            where = summary.dropped_examples[reason]
            raise InputError(f"{count:,} of {len(rows):,} rows cannot be scored: {reason} ({where}).")
    unknown = np.flatnonzero(dataset.skills.codes_in(model.skill_ids) < 0)
    if len(unknown) and not call.skip_unknown_skills:
        raise InputError(
            f"The model has no skill '{dataset.skills.ids[unknown[0]]}'; its own look like "
            f"'{model.skill_ids[0]}'. To score the other rows, set the parameter skip_unknown_skills."
        )
    return dataset, Scorer(model, dataset.skills.ids, is_timed(dataset), call.options.as_of)


def _carry_on(model: SavedModel, rows: Any, carried: list[str], call: Call) -> tuple[Scorer, Cohort]:
    """Each student of `rows` from their state on. A row with neither skill nor answer only brings a state."""
    ids, states = _given_states(model, rows, carried)
    keeps_record = model.questions is not None
    answers = rows[rows.reindex(columns=["skill_id", "correct"]).replace("", None).notna().any(axis=1)]
    if len(answers):
        dataset, scorer = _read(model, answers.drop(columns=carried), call)
        shard, place_of = dataset.shard(0), {as_seen(name): place for place, name in enumerate(ids)}
        places = np.array([place_of[as_seen(name)] for name in shard.students["student_id"]], np.int64)
        before = states.take(places)
        if keeps_record:
            times = shard.rows["order"].to_numpy()[shard.offsets[:-1]] if is_timed(dataset) else None
            _check_times(Practice.of_records(before.records), times, shard.students["student_id"])
        latest = np.arange(len(states))
        latest[places] = len(states) + np.arange(len(places))
        states = States.join([states, scorer.advance(shard, before)[1]]).take(latest)
    else:
        scorer = Scorer(model, [], True, call.options.as_of)
    students = pl.DataFrame({"student_id": pl.Series(ids, dtype=pl.String)})
    students = students.with_columns(from_starting_state=np.count_nonzero(states.recurrent, 1) == 0)
    return scorer, Cohort(students, states, Practice.of_records(states.records) if keeps_record else None)


def _given_states(model: SavedModel, rows: Any, carried: list[str]) -> tuple[list[str], States]:
    """The students in the order of their first rows, and their states. Whoever has none is new."""
    if len(rows) == 0 or rows["student_id"].isna().any():
        raise InputError("A request needs at least one row, and a student_id in every row.")
    names: dict[str, str] = {}
    given: dict[str, set[bytes]] = defaultdict(set)
    for student, *cells in zip(*(rows[name] for name in ("student_id", *carried)), strict=True):
        name = names.setdefault(as_seen(id_text(student)), id_text(student))
        given[name] |= {_decoded(cell, name) for cell in cells if pd.isna(cell) is not True} - {b""}
    parts = []
    for name, states in given.items():
        if len(states) > 1:
            raise InputError(f"The rows of student '{name}' hold different states.")
        try:
            if states:
                recurrent, record = split_state(model, states.pop())
                parts.append(States(recurrent[None], Records(offsets_of([len(record)]), record)))
            else:
                parts.append(States.blank(1, model.weights.state_size))
        except InputError as error:
            raise InputError(f"Student '{name}': {error}") from None
    return list(given), States.join(parts)


def _decoded(cell: Any, student: str) -> bytes:
    """Many encoders break base64 into lines."""
    try:
        return cell if isinstance(cell, bytes) else base64.b64decode("".join(cell.split()), validate=True)
    except ValueError, AttributeError:
        raise InputError(f"The state of student '{student}' is not base64 text.") from None


def _check_times(before: Practice, firsts: Any, students: pl.Series) -> None:
    """A state cannot take in an answer from its past, and may hold that answer already."""
    if firsts is None:
        return
    late = np.flatnonzero((before.time != NO_TIME) & (before.time > firsts[before.owners]))
    if len(late):
        student = int(before.owners[late[0]])
        raise InputError(
            f"The state of student '{students[student]}' holds answers later than the one of "
            f"{moments.to_text(int(firsts[student]))}. Leave a late answer to `score --from`."
        )


def _whole(tables: Tables, name: str, cohort: Cohort) -> pl.DataFrame:
    return pl.concat(plain_frame(part) for part in tables.parts(name, cohort))


def _students(scorer: Scorer, cohort: Cohort, tables: Tables) -> Any:
    """A row a student, with their new state and their rows of each table."""
    ids = cohort.students["student_id"].to_list()
    states = [base64.b64encode(cell).decode() for cell in scorer.cells(cohort.states).to_pylist()]
    reply: dict[str, list[Any]] = {"student_id": ids, "state": states}
    for name in tables.names:
        own: dict[str, list[Any]] = {student: [] for student in ids}
        for row in _whole(tables, name, cohort).iter_rows(named=True):
            own[row.pop("student_id")].append(row)
        reply[name] = list(own.values())
    return pd.DataFrame(reply)


def _to_pandas(table: pl.DataFrame) -> Any:
    """With None for null, since MLflow writes NaN and NaT into its JSON as they are."""
    frame = table.to_pandas()
    for column in table:
        if column.has_nulls():
            frame[column.name] = pd.Series(column.to_list(), dtype=object)
    return frame
