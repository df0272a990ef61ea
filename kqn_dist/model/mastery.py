"""Where students stand now, as `KQN.forward` would give it, from their states alone and on the CPU.

With v = (h, the student's features, 1), a plain query's logit is v times its skill's row, so all skills are
one matrix product. Any other query adds (A h + a) · z, whose first factor serves all of a student's queries.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kqn_dist.core.batch import Codes, Floats, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.model.context import UNITS
from kqn_dist.model.features import QUERY_FEATURES, STUDENT_FEATURES, Address, describe, describe_student
from kqn_dist.model.network import Tables
from kqn_dist.model.records import TYPICAL, entries_of, skill_part, student_part
from kqn_dist.ops.cpu.buffers import aligned
from kqn_dist.ops.cpu.matmul import PANEL, matmul, pack
from kqn_dist.ops.cpu.simd import LINE, WIDTH, at, load, pointer, splat, store, total

_GROUP = 48  # students to a matrix product

_inline = compiled(forceinline=True, error_model="numpy", _nrt=False)


class Readout(NamedTuple):
    """A network's side of the queries about some skills, which are its columns."""

    rows: Floats  # [UNITS + columns, the size of v], padded: those of A and a, and then the skills'
    panels: Floats  # the same, packed for `matmul`
    features: Floats  # [QUERY_FEATURES, UNITS]
    skill_rows: Floats  # [columns, UNITS]
    question_rows: Floats  # [slots, UNITS]
    column_of: Codes  # by the model's code, or -1

    @classmethod
    def of(cls, tables: Tables, skills: Codes | None = None) -> Readout:
        """For these of the model's skills, or for all."""
        weights, head = tables
        hidden, column_of = weights.hidden, np.full(len(weights.readout), -1, np.int32)
        skills = np.arange(len(column_of), dtype=np.int32) if skills is None else skills
        column_of[skills] = np.arange(len(skills))
        one = hidden + STUDENT_FEATURES
        rows = np.zeros((UNITS + -(-len(skills) // PANEL) * PANEL, (one // LINE + 1) * LINE), np.float32)
        own = rows[UNITS : UNITS + len(skills)]
        own[:, :hidden], own[:, one] = _array(weights.readout)[skills], _array(weights.readout_bias)[skills]
        if head is None:  # its students have no records and its questions no evidence, so all is plain
            unused = np.zeros((len(skills), 0), np.float32)
            return cls(rows, pack(rows, True), unused, unused, unused, column_of)
        own[:, hidden:one] = np.outer(_array(head.trust)[skills], _array(head.student))
        rows[:UNITS, :hidden], rows[:UNITS, one] = _array(head.to_vector), _array(head.to_logit)
        tables_of_z = _array(head.features), _array(head.skill_rows)[skills], _array(head.question_rows)
        return cls(rows, pack(rows, True), *tables_of_z, column_of)


class Asked(NamedTuple):
    """Queries, each about a question of one skill. Those of one student are best kept together."""

    students: Codes
    skills: Codes  # the model's codes, which must be among the columns
    keys: Codes
    difficulties: Floats
    evidence: Floats
    slots: Codes


@compiled(error_model="numpy")
def mastery_logits(readout: Readout, h: Floats, offsets: Ints, values: Floats, now: int) -> Floats:
    """Students by columns: a typical question of each skill. `offsets` and `values` are of `Records`."""
    (width, size), columns = readout.rows.shape, len(readout.skill_rows)
    logits, group = np.empty((len(h), columns), np.float32), min(len(h), _GROUP)
    listed = np.empty(columns, np.int32)
    memory = aligned(group * (size + width) + columns * (UNITS + QUERY_FEATURES))
    for first in range(0, len(h), _GROUP):
        v, products = pointer(memory), at(pointer(memory), group * size)  # in the loop, or it would be freed
        z, features = at(products, group * width), at(products, group * width + columns * UNITS)
        count = min(_GROUP, len(h) - first)
        for i in range(count):
            _fill(at(v, i * size), size, h, first + i, student_part(offsets, values, first + i), now)
        _multiply(readout, v, count, width, products)
        for i in range(count):
            record, found = student_part(offsets, values, first + i), 0
            for entry in entries_of(offsets, first + i):
                column, out = readout.column_of[int(record[entry])], at(features, found * QUERY_FEATURES)
                if column >= 0 and describe(record, at(record, entry + 1), now, *TYPICAL, out):
                    _start(readout, column, 0, at(z, found * UNITS))
                    listed[found], found = column, found + 1
            _add_features(readout, features, found, z)
            own, row = at(products, i * width), at(pointer(logits), (first + i) * columns)
            for column in range(columns):
                row[column] = own[UNITS + column]
            for place in range(found):
                row[listed[place]] += _shift(readout, at(z, place * UNITS), own)
    return logits


@compiled(error_model="numpy")
def question_logits(
    readout: Readout, h: Floats, offsets: Ints, values: Floats, now: int, asked: Asked
) -> Floats:
    """The logit of each query."""
    size, logits = readout.rows.shape[1], np.empty(len(asked.students), np.float32)
    memory = aligned(size + 2 * UNITS + QUERY_FEATURES)
    for q, student in enumerate(asked.students):
        v, own = pointer(memory), at(pointer(memory), size)
        z, features = at(own, UNITS), at(own, 2 * UNITS)
        record, column = student_part(offsets, values, student), readout.column_of[asked.skills[q]]
        if q == 0 or student != asked.students[q - 1]:
            _fill(v, size, h, student, record, now)
            _multiply(readout, v, 1, UNITS, own)
        row, sums = at(pointer(readout.rows), (UNITS + column) * size), splat(0.0)
        for j in range(0, size, WIDTH):
            sums = sums + load(v, j) * load(row, j)
        logits[q] = total(sums) - asked.difficulties[q]
        skill = skill_part(offsets, values, student, asked.skills[q])
        if describe(record, skill, now, asked.keys[q], asked.difficulties[q], asked.evidence[q], features):
            _start(readout, column, asked.slots[q], z)
            _add_features(readout, features, 1, z)
            logits[q] += _shift(readout, z, own)
    return logits


@_inline
def _fill(v: Address, size: int, h: Floats, student: int, record: Address, now: int) -> None:
    hidden = h.shape[1]
    for j in range(size):
        v[j] = h[student, j] if j < hidden else j == hidden + STUDENT_FEATURES
    describe_student(record, now, at(v, hidden))


@_inline
def _multiply(readout: Readout, v: Address, count: int, width: int, out: Address) -> None:
    """Each of `count` vectors times the first `width` rows."""
    size = readout.rows.shape[1]
    matmul(
        v, size, 1, pointer(readout.panels), size * PANEL, PANEL, out, width, (count, size, width), False, 0
    )


@_inline
def _start(readout: Readout, column: int, slot: int, z: Address) -> None:
    """E_k + Q_q."""
    skill = at(pointer(readout.skill_rows), column * UNITS)
    question = at(pointer(readout.question_rows), slot * UNITS)
    for j in range(0, UNITS, WIDTH):
        store(z, j, load(skill, j) + load(question, j))


@_inline
def _add_features(readout: Readout, features: Address, count: int, z: Address) -> None:
    """F f, for `count` queries."""
    shape = (count, QUERY_FEATURES, UNITS)
    matmul(features, QUERY_FEATURES, 1, pointer(readout.features), PANEL, UNITS, z, UNITS, shape, True, 0)


@compiled(forceinline=True, fastmath={"reassoc", "contract", "nsz"}, _nrt=False)
def _shift(readout: Readout, z: Address, weights: Address) -> np.float32:
    """ReLU(z) · (A h + a)."""
    shift = np.float32(0)
    for j in range(readout.features.shape[1]):  # LLVM would unroll a constant count, and not vectorise it
        shift += max(z[j], np.float32(0)) * weights[j]
    return shift


def _array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.cpu().numpy())
