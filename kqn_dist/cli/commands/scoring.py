"""`score`."""

from typing import Annotated, Any, Literal

from typer import Option

from kqn_dist.cli.options import GpusPerWorker, Inputs, ModelName, Overwrite, Result, framed
from kqn_dist.core.errors import InputError


def _status(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=f"{text} by default.", rich_help_panel="Statuses")


@framed(cluster=True)
def score(
    context: Any,
    options: Any,
    inputs: Inputs,
    model: ModelName,
    out: Annotated[str, Option(metavar="DIR", help="Where to write the result.", show_default=False)],
    earlier: Annotated[
        str | None,
        Option(
            "--from", metavar="EARLIER_DIR", help="Carry on from this result; INPUT need hold only new rows."
        ),
    ] = None,
    changed_only: Annotated[
        bool, Option("--changed-only", help="With --from: mastery only for students who changed.")
    ] = False,
    delta: Annotated[
        bool, Option("--delta", help="As --changed-only, and states only for them too. Much faster.")
    ] = False,
    restarts: Annotated[
        Literal["attempt-ids", "positions", "both", "neither"] | None,
        Option(help="With --from: what starts again in each export. By default the rows show it."),
    ] = None,
    as_of: Annotated[
        str | None,
        Option(metavar="TIME", help="Give mastery at this later time, and not as of each last answer."),
    ] = None,
    predictions: Annotated[
        bool, Option("--predictions", help="Also write each response's prediction.")
    ] = False,
    skills: Annotated[
        list[str] | None, Option(metavar="A,B|FILE", help="Limit the tables to these skills, by id or name.")
    ] = None,
    recommend: Annotated[
        int | None,
        Option(min=1, metavar="K", help="Recommend K skills: those in progress, and those that come next."),
    ] = None,
    recommend_items: Annotated[
        int | None, Option(min=1, metavar="K", help="Recommend K questions of such skills, near the target.")
    ] = None,
    target: Annotated[
        float | None,
        Option(
            min=0, max=1, help="Recommend the skills nearest this chance. Questions aim at 0.7 without it."
        ),
    ] = None,
    candidates: Annotated[
        list[str] | None,
        Option(metavar="A,B|FILE", help="Recommend those of these skills nearest the target."),
    ] = None,
    groups: Annotated[
        str | None, Option(metavar="FILE", help="A table of students to classes, for mastery by class.")
    ] = None,
    mastered_above: Annotated[float | None, _status("P", "Mastered needs at least this chance: 0.75")] = None,
    mastered_correct: Annotated[
        int | None, _status("N", "and this many right answers on the skill: 3")
    ] = None,
    stuck_below: Annotated[float | None, _status("P", "Stuck needs a chance below this: 0.4")] = None,
    stuck_wrong: Annotated[int | None, _status("N", "and this many wrong answers on the skill: 3")] = None,
    rare_below: Annotated[int | None, _status("N", "A skill with fewer training answers is rare: 20")] = None,
    file_format: Annotated[
        Literal["parquet", "csv"], Option("--format", help="csv suits small populations.")
    ] = "parquet",
    overwrite: Overwrite = False,
    gpus_per_worker: GpusPerWorker = 0,
) -> Result:
    """Write every student's probability of answering every skill correctly."""
    if (changed_only or delta) and not earlier:
        raise InputError(f"{'--delta' if delta else '--changed-only'} needs --from, to know what changed.")
    if candidates and not (recommend or recommend_items):
        raise InputError("--candidates needs --recommend K or --recommend-items K.")
    if restarts and not earlier:
        raise InputError("--restarts needs --from: it says how one export follows another.")
    from kqn_dist.data.moments import to_seconds
    from kqn_dist.scoring.continuation import Restarts
    from kqn_dist.scoring.options import ScoreOptions
    from kqn_dist.scoring.practice import Thresholds
    from kqn_dist.workflows import scoring

    stated = (
        Restarts(restarts in ("attempt-ids", "both"), restarts in ("positions", "both")) if restarts else None
    )
    moment = None if as_of is None else to_seconds(as_of, "--as-of")
    given: dict[str, Any] = {
        "mastered_above": mastered_above,
        "mastered_correct": mastered_correct,
        "stuck_below": stuck_below,
        "stuck_wrong": stuck_wrong,
        "rare_below": rare_below,
    }
    wanted = ScoreOptions(
        predictions=predictions,
        skills=skills,
        recommend=recommend or 0,
        target=target,
        candidates=candidates,
        changed_only=changed_only or delta,
        delta=delta,
        file_format=file_format,
        restarts=stated,
        as_of=moment,
        recommend_items=recommend_items or 0,
        thresholds=Thresholds(**{name: value for name, value in given.items() if value is not None}),
    )
    request = scoring.Request(
        inputs, options, model, out, wanted, earlier, overwrite, groups, gpus_per_worker
    )
    return scoring.score(request, context).shown()
