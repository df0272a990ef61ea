"""`prepare` and `simulate`."""

from typing import Annotated, Any

from typer import Option

from kqn_dist.cli.importing import without_modules
from kqn_dist.cli.options import Inputs, Overwrite, Result, framed
from kqn_dist.core.errors import InputError


@framed(cluster=True)
def prepare(
    context: Any,
    options: Any,
    inputs: Inputs,
    out: Annotated[str, Option(metavar="DATASET", help="The folder to write.", show_default=False)],
    overwrite: Overwrite = False,
) -> Result:
    """Turn a log into a dataset, and say what was understood of it."""
    from kqn_dist.storage.locations import Location

    # Arrow and numba import these wherever they are installed, which takes a third of a small log's time.
    with without_modules(*(("pandas", "scipy.linalg") if context.address is None else ())):
        return dict(context.dataset(inputs, options, Location.of(out), overwrite).summary.shown(), out=out)


@framed()
def simulate(
    students: Annotated[int, Option(min=1, help="How many students.", show_default=False)],
    out: Annotated[str, Option(metavar="FILE", help="A .csv, .csv.gz or .parquet file.", show_default=False)],
    skills: Annotated[int, Option(min=1, max=200_000, help="How many skills.")] = 50,
    seed: Annotated[int, Option(min=0, help="Settles the skills and the students.")] = 0,
    concepts: Annotated[int, Option(min=1, max=1000, help="Hidden concepts; skills take them in turn.")] = 5,
    mean_length: Annotated[float, Option(min=1, max=1_000_000, help="Responses a student, on average.")] = 50,
    skew: Annotated[float, Option(min=0, max=3, help="The sigma of the log-normal history lengths.")] = 0.9,
    first_student: Annotated[
        int, Option(min=0, help="Another first number gives new students of the same skills.")
    ] = 1,
    questions: Annotated[int, Option(min=0, max=10**7, help="How many questions, over all skills.")] = 0,
    forgetting: Annotated[
        float, Option(min=0, max=10, help="Students take breaks; a month costs a skill this many logits.")
    ] = 0.0,
    overwrite: Overwrite = False,
) -> Result:
    """Write the log of a simulated population."""
    from kqn_dist.data import simulation
    from kqn_dist.storage.locations import Location

    file = Location.of(out)
    if file.exists() and not (overwrite and file.is_file()):
        raise InputError(f"{out} exists. Choose another --out, or replace a file with --overwrite.")
    log = simulation.simulate(
        students, skills, seed, concepts, mean_length, skew, first_student, questions, forgetting
    )
    return {"students": students, "responses": simulation.write(log, file), "out": out}
