"""Time kqn-dist beside its rivals, and print the tables of docs/benchmarks.md."""

import compileall
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import (
    commands,
    default_model,
    evaluating,
    peers,
    population,
    preparing,
    reporting,
    searching,
    speed,
)
from benchmarks.measuring import ROOT, Bench

SUITES = {
    suite.__name__: suite
    for suite in (
        *(speed.kernels, speed.pykt, speed.threads, speed.portability),
        *(
            default_model.training,
            default_model.vocabulary,
            default_model.python,
            default_model.difficulties,
            peers.race,
        ),
        *(commands.commands, commands.plain_tune, commands.models, reporting.mantel, reporting.reports),
        *(preparing.prepare, preparing.shapes, preparing.extremes),
        *(population.population, population.classroom, population.student, population.tables),
        *(evaluating.evaluate, evaluating.validation, evaluating.auc_error),
        *(searching.workers, searching.grid),
    )
}


def main(
    data: Annotated[Path, typer.Argument(help="The public data: see docs/benchmarks.md.", exists=True)],
    suites: Annotated[list[str] | None, typer.Argument(help=f"Some of: {', '.join(SUITES)}.")] = None,
    work: Annotated[Path, typer.Option(help="Where large inputs are kept: about 10 GB.")] = Path(
        "benchmark-runs"
    ),
    pykt: Annotated[Path | None, typer.Option(help="A clone of pyKT's repository.", exists=True)] = None,
) -> None:
    if unknown := set(suites or ()) - SUITES.keys():
        raise typer.BadParameter(f"There is no suite {unknown.pop()}.")
    work.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "kqn_dist", quiet=1)  # as installing does, and has done for the rivals
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory(dir=work.absolute()) as home:
        os.environ["KQN_DIST_HOME"] = home
        for name in suites or SUITES:
            SUITES[name](Bench(data.absolute(), work.absolute(), pykt))


typer.run(main)
