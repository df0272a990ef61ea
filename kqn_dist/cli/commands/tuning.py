"""`tune`, `evaluate` and `ui`."""

from typing import Annotated, Any

from typer import Argument, Option

from kqn_dist.cli.options import GpusPerWorker, Inputs, ModelName, Result, framed
from kqn_dist.core.errors import InputError


@framed(cluster=True)
def tune(
    context: Any,
    options: Any,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[INPUT...]",
            help="The log to learn from. Without one, a simulated population.",
            show_default=False,
        ),
    ] = None,
    test: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="A log to measure the final model on. It never chooses anything."),
    ] = None,
    test_since: Annotated[
        str | None, Option(metavar="TIME", help="Hold out the answers from this time on, and test on them.")
    ] = None,
    spec: Annotated[str | None, Option(metavar="FILE.toml", help="A grid of settings: see jobs/.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=V1,V2", help="A fixed setting, or an axis of the grid."),
    ] = None,
    repeats: Annotated[int | None, Option(min=1, help="Train each point with this many seeds.")] = None,
    asha: Annotated[
        bool | None, Option("--asha/--no-asha", help="Stop poor trials early.", show_default=False)
    ] = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="Continue from this model. New skills are added.")
    ] = None,
    dkt: Annotated[
        bool, Option("--dkt", help="Also train DKT, and DKT fed the winner's skill vectors.")
    ] = False,
    workers: Annotated[int, Option(min=1, help="Data-parallel workers for each trial.")] = 1,
    cpus_per_worker: Annotated[
        int | None, Option(min=1, help="By default, what the trials leave free.")
    ] = None,
    gpus_per_worker: Annotated[
        float | None, Option(min=0, help="By default 1 if there are GPUs. A fraction shares one.")
    ] = None,
    name: Annotated[str | None, Option(help="A name for the search.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on an interrupted search.")] = False,
    checkpoint_seconds: Annotated[
        float, Option(min=0, help="The least time between a trial's checkpoints.")
    ] = 30.0,
    register: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The registered model's name: by default kqn, or kqn-demo with no INPUT."
        ),
    ] = None,
    promote: Annotated[
        bool, Option("--promote", help="Make the model champion, even if there is one.")
    ] = False,
    promote_if_better: Annotated[
        bool,
        Option("--promote-if-better", help="Make it champion only if it clearly wins on the test answers."),
    ] = False,
) -> Result:
    """Search a grid of settings, refit the best and register it in MLflow."""
    if test and test_since is not None:
        raise InputError("Give either --test or --test-since, which holds out a part of INPUT.")
    if promote and promote_if_better:
        raise InputError("Give either --promote or --promote-if-better.")
    if promote_if_better and not test and test_since is None:
        raise InputError("--promote-if-better needs answers to compare on: add --test-since or --test.")
    from kqn_dist.data.moments import to_seconds
    from kqn_dist.workflows.spec import Spec

    since = None if test_since is None else to_seconds(test_since, "--test-since")
    grid = (Spec.read(spec) if spec else Spec()).overridden(assignments or (), repeats, asha)
    from kqn_dist.workflows import tuning

    request = tuning.Request(
        inputs or (),
        test or (),
        options,
        grid,
        workers,
        cpus_per_worker,
        gpus_per_worker,
        name,
        resume,
        init,
        dkt,
        register,
        "always" if promote else "if better" if promote_if_better else "never",
        checkpoint_seconds,
        since,
    )
    return tuning.tune(request, context) | {"inputs": test or inputs or []}


@framed(cluster=True)
def evaluate(
    context: Any,
    options: Any,
    inputs: Inputs,
    model: ModelName,
    since: Annotated[
        str | None,
        Option(metavar="TIME", help="Measure only the answers from this time on, given the earlier ones."),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Compare with this model, on the same answers.")
    ] = None,
    gpus_per_worker: GpusPerWorker = 0,
) -> Result:
    """Measure how well a model predicts a log."""
    from kqn_dist.data.moments import to_seconds

    moment = None if since is None else to_seconds(since, "--since")
    from kqn_dist.workflows import evaluating

    return evaluating.evaluate(inputs, options, model, context, moment, against, gpus_per_worker)


def ui(port: Annotated[int, Option(min=1, max=65535, help="The port, on loopback.")] = 5000) -> None:
    """Start the MLflow UI on this machine."""
    from kqn_dist.cli.terminal import terminal

    with terminal(False) as screen:
        from kqn_dist.tracking.store import Store
        from kqn_dist.tracking.ui import serve

        serve(Store(), port, screen.note)
