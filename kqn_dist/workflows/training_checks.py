"""Whether a dataset can be trained on, and with which skills. This needs no PyTorch, so it answers early."""

from collections.abc import Sequence

from kqn_dist.core.errors import InputError
from kqn_dist.data.dataset import Dataset, codes_in


def training_skills(dataset: Dataset, known: Sequence[str]) -> list[str]:
    """The `known` skills and then the dataset's new ones. Refuses a dataset with nothing to learn."""
    _check(dataset)
    skills = dataset.skills
    used = [skill for skill, count in zip(skills.ids, skills.responses, strict=True) if count]
    return [*known, *(skill for skill, code in zip(used, codes_in(used, known), strict=True) if code < 0)]


def check_answers(dataset: Dataset, what: str) -> None:
    targets, correct = sum(dataset.count("targets", "all")), sum(dataset.count("correct", "all"))
    if not targets:
        raise InputError(f"No student of {what} has a second attempt to predict. Is --student-col right?")
    if correct in (0, targets):
        kind = "correct" if correct else "wrong"
        raise InputError(
            f"All answers to predict in {what} are {kind}: it needs both classes. Is --correct-col right?"
        )


def _check(dataset: Dataset) -> None:
    summary = dataset.summary
    check_answers(dataset, "the training data")
    if summary.skills > max(1000, summary.responses / 2):
        raise InputError(
            f"{summary.skills:,} skills in {summary.responses:,} responses leave nothing to learn. "
            "Is the skill column an id? Name the right one with --skill-col."
        )
    for part in ("train", "valid"):
        students, targets, correct = (
            sum(dataset.count(what, part)) for what in ("students", "targets", "correct")
        )
        if correct in (0, targets) or (part == "train" and students < 2):
            raise InputError(
                f"Too few students to split: with {summary.students}, the training four fifths and the "
                "validation fifth do not both have correct and wrong answers."
            )
