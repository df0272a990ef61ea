"""Options that several commands share, and the frame that every command runs in."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="Files, folders, globs or URIs of a log, or a prepared dataset.",
        show_default=False,
    ),
]
ModelName = Annotated[
    str,
    Option(
        "--model",
        metavar="MODEL",
        help="A URI such as models:/kqn@champion, or a model folder.",
        show_default=False,
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result in --out.")]
GpusPerWorker = Annotated[
    float,
    Option(
        min=0,
        help="Run the model on GPUs: 1 for each worker, or a fraction to share one.",
        rich_help_panel="Cluster",
    ),
]

_READING = {
    "layout": "The layout, where it is not recognised: see docs/inputs.md.",
    "student_col": "The column of student ids.",
    "skill_col": "The column of skills.",
    "correct_col": "The column of answers.",
    "order_col": "The column of times or positions; none keeps file order.",
    "item_col": "The column of item ids, or none.",
    "attempt_col": "The column of attempt ids, or none.",
    "bundle_col": "The column of questions that were set together, or none.",
    "separate_answers": "Vouch that each row is a separate answer, even at one time.",
    "item_skills": "A table of items to skills: pairs, lists or a Q-matrix.",
    "skill_names": "A table of skill ids to names.",
    "skill_separator": "What separates several skills in one cell.",
    "correct_threshold": "The lowest score that counts as correct.",
    "encoding": "The text encoding, if it is not UTF-8.",
    "time_unit": "The unit of times given as small numbers: ms, s, min, h or d.",
    "date_order": "dmy or mdy, where dates leave it open.",
    "decimal": "point or comma, where numbers leave it open.",
    "sheet": "The sheet of an xlsx workbook.",
}


def _parameter(name: str, kind: Any, default: object, option: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _read_parameter(name: str, text: str) -> inspect.Parameter:
    option = Option("--" + name.replace("_", "-"), help=text, rich_help_panel="Reading the log")
    if name == "separate_answers":
        return _parameter(name, bool, False, option)
    return _parameter(name, float | None if name == "correct_threshold" else str | None, None, option)


_READ_PARAMETERS = [_read_parameter(name, text) for name, text in _READING.items()]
_CLUSTER_PARAMETERS = [
    _parameter(
        "address",
        str | None,
        None,
        Option(
            help="A Ray cluster: auto, HOST:PORT, its dashboard's URL, or local.", rich_help_panel="Cluster"
        ),
    ),
    _parameter(
        "detach",
        bool,
        False,
        Option("--detach", help="With a URL: submit the job and return.", rich_help_panel="Cluster"),
    ),
]
_COMMON_PARAMETERS = [
    _parameter("as_json", bool, False, Option("--json", help="Print the result as one JSON object.")),
    _parameter("verbose", bool, False, Option("--verbose", help="Send the full log to stderr.")),
    inspect.Parameter("invocation", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=typer.Context),
]

Result = dict[str, Any]
Command = Callable[..., Result]


def framed(cluster: bool = False) -> Callable[[Command], Callable[..., None]]:
    """Make a function that gives a result into a command, shown by the view of its name.

    A parameter `options` becomes the reading options, and `context` a `Context`.
    """

    def decorate(function: Command) -> Callable[..., None]:
        own = inspect.signature(function).parameters

        @functools.wraps(function)
        def command(*, invocation: typer.Context, **values: Any) -> None:
            from kqn_dist.cli import views
            from kqn_dist.cli.terminal import terminal
            from kqn_dist.core.errors import InputError

            if (values.get("address") or "").startswith(("http://", "https://")):
                from kqn_dist.cli.remote import submit

                submit(invocation, values)
                return
            with terminal(values["verbose"]) as screen:
                from kqn_dist.data.reading.options import ReadOptions
                from kqn_dist.workflows.context import Context

                if values.get("detach"):
                    raise InputError("--detach needs --address with the http(s) URL of a Ray dashboard.")
                with Context(values.get("address"), screen) as context:
                    values |= {
                        "context": context,
                        "options": ReadOptions(**{name: values[name] for name in _READING if name in values}),
                    }
                    result = function(**{name: values[name] for name in own})
            if values["as_json"]:
                typer.echo(json.dumps(result))
            else:
                getattr(views, function.__name__)(result)

        parameters = [
            p.replace(kind=p.KEYWORD_ONLY) for name, p in own.items() if name not in ("options", "context")
        ]
        parameters += (
            _COMMON_PARAMETERS + _CLUSTER_PARAMETERS * cluster + _READ_PARAMETERS * ("options" in own)
        )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
