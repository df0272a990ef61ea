"""Running a command on a cluster as a Ray job, and looking after such jobs."""

import json
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from kqn_dist.core.errors import InputError, redact

if TYPE_CHECKING:
    from kqn_dist.cluster.jobs import Jobs

UPLOAD_BYTES = 100 * 2**20  # Ray holds an upload in the head's memory
_LOGS = ("inputs", "test")
_FILES = (
    "spec",
    "item_skills",
    "skill_names",
    "groups",
    "true_clusters",
    "model",
    "against",
    "compare",
    "further",
    "init",
    "skills",
    "candidates",
)
_FOLDERS = {"out": "--out", "earlier": "--from"}

jobs = typer.Typer(help="Look after jobs that were submitted with --address URL.", no_args_is_help=True)
Job = Annotated[str, Argument(help="The id that the submission printed.", show_default=False)]
Address = Annotated[str, Option(help="The http(s) URL of the Ray dashboard.", show_default=False)]


def submit(invocation: typer.Context, values: dict[str, Any]) -> None:
    """Run the same command on the cluster, with the local files that it names."""
    from kqn_dist.cli.terminal import terminal

    address, detach, as_json = values["address"], values["detach"], values["as_json"]
    with terminal(values["verbose"]) as screen, tempfile.TemporaryDirectory() as scratch:
        from kqn_dist.cluster.jobs import Jobs

        for name, option in _FOLDERS.items():
            if (place := values.get(name)) and "://" not in place and not Path(place).is_absolute():
                raise InputError(
                    f"{option} {place} would be lost with the job. "
                    "Give an s3:// URI, or a path that every node mounts."
                )
        luggage = _Luggage(Path(scratch))
        values = {name: luggage.pack(name, value) for name, value in values.items()}
        client = Jobs(address)
        screen.stage("Submitting")
        job = client.submit(
            arguments(invocation, values | {"address": "auto", "detach": False}),
            luggage.folder if luggage.size else None,
        )
    if detach:
        shown = shlex.quote(redact(address))
        hint = f"Submitted {job}\nNext: kqn-dist job logs {job} --follow --address {shown}"
        typer.echo(json.dumps({"job": job}) if as_json else hint)
    else:
        typer.echo(f"Submitted {job}. Ctrl-C leaves it running; kqn-dist job stop ends it.", err=True)
        _follow(client, job, as_json)


def arguments(invocation: typer.Context, values: dict[str, Any]) -> list[str]:
    """The command line that gives these values."""
    options, positional = [], []
    for parameter in invocation.command.params:
        value = values.get(str(parameter.name))
        if value is None or value == parameter.default:
            continue
        if parameter.param_type_name == "argument":
            positional += value
        elif isinstance(value, bool):
            options.append(parameter.opts[0] if value else parameter.secondary_opts[0])
        else:
            options += [
                f"{parameter.opts[0]}={item}" for item in (value if isinstance(value, list) else [value])
            ]
    return [str(invocation.command.name), *options, "--", *positional]


class _Luggage:
    """Local files that travel with a job. A path that is not here is left for the cluster to find."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.size = folder, 0

    def pack(self, name: str, value: Any) -> Any:
        if name not in (*_LOGS, *_FILES) or not value:
            return value
        if isinstance(value, list):
            return [self.pack(name, item) for item in value]
        if "://" in value or len(value) > 250:
            return value
        from kqn_dist.data.reading.sources import find_sources

        path, place = Path(value), f"files/{len(list(self.folder.glob('files/*')))}"
        if path.is_dir():
            if name in _LOGS and (path / "manifest.json").exists():
                return str(path.absolute())  # a prepared dataset: workers must see it where it is
            files, entry = {file: file.relative_to(path) for file in path.rglob("*") if file.is_file()}, place
        elif path.is_file():
            files, entry = {path: Path(path.name)}, f"{place}/{path.name}"
        elif name in _LOGS and not path.is_absolute():
            files, entry = (
                {Path(s.location.path): Path(s.label) for s in find_sources([value])},
                f"{place}/**",
            )
        else:
            return value
        size = sum(file.stat().st_size + 1 for file in files)
        if self.size + size > UPLOAD_BYTES:
            raise InputError(
                f"{value} takes the job's local files past {UPLOAD_BYTES // 2**20} MB. Put it "
                "where the cluster can read it: an s3:// URI, or file:///PATH if every node mounts it."
            )
        self.size += size
        for file, relative in files.items():
            (self.folder / place / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, self.folder / place / relative)
        return entry


def _follow(client: Jobs, job: str, as_json: bool = False) -> None:
    """Stream the job's output, and end with its exit status."""
    import os

    from kqn_dist.cli.terminal import terminal

    result: list[str] = []
    with os.fdopen(os.dup(1), "w", 1) as stdout, terminal(False) as screen:

        def show(line: str) -> None:
            if not as_json:
                print(redact(line), file=stdout)
            elif line.startswith('{"'):
                result[:] = [line]
            else:
                screen.note(line)

        state = client.follow(job, show)
    if state.exit_status:
        typer.echo(f"Job {job} {state.status.lower()}.", err=True)
        raise typer.Exit(state.exit_status)
    for line in result:
        typer.echo(line)


def _ask(address: str, question: Any) -> Any:
    from kqn_dist.cli.terminal import terminal

    with terminal(False):
        from kqn_dist.cluster.jobs import Jobs

        return question(Jobs(address))


@jobs.command()
def status(
    job: Job,
    address: Address,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether a job is pending, running, succeeded, failed or stopped."""
    state = _ask(address, lambda client: client.state(job))
    typer.echo(
        json.dumps({"job": job, "status": state.status, "exit_status": state.exit_status})
        if as_json
        else state.status
    )


@jobs.command()
def logs(
    job: Job,
    address: Address,
    follow: Annotated[
        bool, Option("--follow", help="Stream until it ends, and take its exit status.")
    ] = False,
) -> None:
    """Print a job's output."""
    if follow:
        _follow(_ask(address, lambda client: client), job)
    else:
        typer.echo(redact(_ask(address, lambda client: client.logs(job))), nl=False)


@jobs.command()
def stop(job: Job, address: Address) -> None:
    """Stop a job. A search can be carried on with --resume."""
    typer.echo(
        f"Stopping {job}." if _ask(address, lambda client: client.stop(job)) else f"{job} has already ended."
    )
