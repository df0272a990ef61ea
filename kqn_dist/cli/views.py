"""Results, as people read them. Users' text is never taken for markup or control codes."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

Result = dict[str, Any]


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def _cell(value: object) -> Text:
    if isinstance(value, float):
        return Text(f"{value:.4f}")
    return Text("" if value is None else f"{value:,}" if type(value) is int else printable(str(value)))


def _some(result: Result, plural: str) -> str:
    return f"{result[plural]:,} {plural[:-1] if result[plural] == 1 else plural}"


def _say(text: str = "", style: str = "") -> None:
    Console(highlight=False).print(Text(printable(text), style), soft_wrap=True)


def _table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], left: int = 1) -> None:
    table = Table(box=None, show_header=header is not None, pad_edge=False)
    for place, name in enumerate(header or ("", "")):
        table.add_column(name, justify="left" if place < left or header is None else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console(highlight=False).print(table)
    _say()


def _next(*words: str) -> None:
    _say(f"Next: kqn-dist {shlex.join(words)}", "bold")


def _auc(row: Result, key: str) -> str:
    deviation = row.get(f"{key}_std")
    return (
        ""
        if row.get(key) is None
        else f"{row[key]:.4f}" + ("" if deviation is None else f" ± {deviation:.4f}")
    )


def dataset_line(inputs: Sequence[str], summary: Result) -> str:
    name = inputs[0].rstrip("/").rpartition("/")[2] + f" and {len(inputs) - 1} more" * (len(inputs) > 1)
    parts = [_some(summary, key) for key in ("students", "skills", "responses")]
    parts += [f"{count:,} joined by {rule}" for rule, count in summary["joined"].items()]
    parts += [f"{count:,} dropped for {reason}" for reason, count in summary["dropped"].items()]
    return f"{name} ({summary['layout']}): {', '.join(parts)}"


def prepare(result: Result) -> None:
    history = "shortest {shortest:,}, median {median:,}, longest {longest:,}".format(**result["history"])
    rows: list[Sequence[object]] = [("layout", result["layout"])]
    rows += [(f"{role} column", name) for role, name in result["columns"].items()]
    rows += [("order", f"by {result['order']}" if result["order"] else "file order")]
    rows += [(key, result[key]) for key in ("students", "skills", "responses", "attempts")]
    rows += [("joined", f"{count:,} rows, by {rule}") for rule, count in result["joined"].items()]
    rows += [("history lengths", history)]
    for reason, count in result["dropped"].items():
        rows.append(("dropped", f"{count:,}: {reason} (such as {result['dropped_examples'][reason]})"))
    _table(None, [*rows, ("fingerprint", result["fingerprint"])])
    _next("tune", result["out"])


def simulate(result: Result) -> None:
    _say(f"Wrote {_some(result, 'responses')} of {_some(result, 'students')} to {result['out']}")
    _next("tune", result["out"], "--register", "kqn-demo")


def tune(result: Result) -> None:
    board, shown = result["leaderboard"], 10
    axes = list(board[0]["settings"])
    _table(
        [*axes, "valid AUC", "best epoch", "seconds", ""],
        (
            [
                *map(str, row["settings"].values()),
                _auc(row, "valid_auc"),
                row["best_epoch"],
                round(row["seconds"]),
                row["status"].replace("finished", ""),
            ]
            for row in board[:shown]
        ),
        len(axes),
    )
    if len(board) > shown:
        _say(f"MLflow has the other {len(board) - shown} points.")
    for row in board:
        if row["error"]:
            _say(f"{row['trial']} failed. {row['error']}")
    parts = ["valid", "test"] if "test_auc" in result else ["valid"]
    models = {"KQN": result} | result["baselines"]
    _table(
        ["", *(f"{part} AUC" for part in parts)],
        ([name, *(_auc(row, f"{p}_auc") for p in parts)] for name, row in models.items()),
    )
    entry = result["registered"]
    standing = "the champion" if entry["champion"] else "the champion stays (--promote replaces it)"
    _say(f"Registered as {entry['name']} version {entry['version']}: {standing}. Run {result['run_id']}")
    uri = f"models:/{entry['name']}" + ("@champion" if entry["champion"] else f"/{entry['version']}")
    if result["inputs"]:
        _next("score", *result["inputs"], "--model", uri, "--out", "scores")
    else:
        _next("report", "--model", uri, "--out", "report")


def score(result: Result) -> None:
    rows = [
        ("model", result["model"]),
        ("students", result["students"]),
        ("responses scored", result["responses"]),
        ("AUC on them", result["auc"]),
    ]
    remarks = {
        "unknown_skill_responses": "skipped: unknown skill",
        "replayed_responses": "skipped: scored before",
        "new_students": "new students",
        "continued_students": "carried on",
        "idle_students": "idle",
        "late_students": "replayed for a late row",
        "rescored_students": "replayed for the new model",
        "starting_state_students": "with no known skill",
        "resumed_shards": "shards done by an earlier run",
    }
    fresh_start = result["new_students"] == result["students"]
    rows += [
        (text, result[key])
        for key, text in remarks.items()
        if result[key] and not (key == "new_students" and fresh_start)
    ]
    _table(None, [*rows, ("written", f"{result['out']}: {', '.join(result['tables'])}")])
    _next("report", "--model", result["model"], "--out", "report")


def evaluate(result: Result) -> None:
    interval = " (95%: {:.4f} to {:.4f})".format(*result["auc_interval"]) if result["auc_interval"] else ""
    names = {
        "later_auc": "AUC on later answers",
        "log_loss": "log loss",
        "accuracy": "accuracy",
        "calibration_error": "calibration error",
        "wrong_direction_rate": "wrong-direction rate",
        "targets": "targets",
        "unknown_skill_responses": "skipped: unknown skill",
    }
    _table(
        None,
        [("AUC", f"{result['auc']:.4f}{interval}"), *((text, result[key]) for key, text in names.items())],
    )
    columns, header = ("targets", "auc", "log_loss", "accuracy"), ["targets", "AUC", "log loss", "accuracy"]
    _table(
        ["earlier attempts", *header],
        ([row["earlier_attempts"], *(row[c] for c in columns)] for row in result["by_history"]),
    )
    common = [row for row in result["by_skill"] if row["auc"] is not None and row["targets"] >= 100]
    if weakest := sorted(common, key=lambda row: row["auc"])[:5]:
        _table(
            ["weakest skills", *header], ([row["skill_id"], *(row[c] for c in columns)] for row in weakest)
        )
    _next("ui")


def report(result: Result) -> None:
    rows = [
        ("skills", len(result["clusters"])),
        ("left out", len(result["excluded"]) or None),
        ("clusters", len(set(result["clusters"].values()))),
        ("ARI", result["ari"]),
    ]
    _table(None, (row for row in rows if row[1] is not None))
    if tests := [test for test in result["mantel"] if test["method"] == "pearson"]:
        names = list(dict.fromkeys(test[side] for test in tests for side in "ab"))
        _table(None, ((f"model {number}", name) for number, name in enumerate(names, 1)))
        pairs = [f"{names.index(test['a']) + 1} and {names.index(test['b']) + 1}" for test in tests]
        _table(
            ["models", "distance", "Mantel's rho", "p"],
            ([pair, test["metric"], test["rho"], test["p"]] for pair, test in zip(pairs, tests, strict=True)),
            2,
        )
    _say(f"Next: open {result['page']}", "bold")


def trace(result: Result) -> None:
    _say(f"Wrote {result['out']}: {_some(result, 'attempts')}, {_some(result, 'skills')}")
