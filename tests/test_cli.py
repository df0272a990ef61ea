"""Usage errors, specs, start-up, and what a local run asks of Ray and MLflow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from typer.testing import CliRunner

from kqn_dist import InputError
from kqn_dist.cli.app import app
from kqn_dist.cluster import session
from kqn_dist.core.errors import redact
from kqn_dist.workflows.spec import Spec, read_toml
from tests.helpers import ROOT, program, refusal, write


def python(code, **options):
    return subprocess.check_output([sys.executable, "-c", code], text=True, **options).splitlines()[-1]


@pytest.mark.parametrize("command", [[], ["tune"], ["score"], ["job"]])
def test_help_imports_nothing_heavy(command):
    code = f"""import sys
from kqn_dist.cli.app import app
app({[*command, "--help"]}, standalone_mode=False)
print({{"torch", "ray", "mlflow", "polars", "numpy"}} & sys.modules.keys())"""
    assert python(code) == "set()"


def test_bad_input_gives_one_line(log, log_file):
    log.with_columns(correct=1).write_csv("right.csv")
    log.filter(pl.col("student_id").is_in(["s1", "s2"])).write_csv("two.csv")
    for arguments, message in [
        (["tune", "missing.csv"], "No such file or folder: missing.csv"),
        (["tune", log_file, "--test=missing*.csv"], "No file matches"),
        (["tune", log_file, "--set=dimm=3"], "Unknown setting 'dimm'"),
        (["tune", log_file, "--set=dim"], "KEY=VALUE"),
        (["tune", log_file, "--spec", write("bad.toml", "grid = 1")], "unknown key 'grid'"),
        (["tune", log_file, "--resume"], "no search to resume"),
        (["tune", log_file, "--name=../x"], "--name"),
        (["tune", "right.csv"], "are correct"),
        (["tune", "two.csv"], "Too few students"),
        (["score", log_file, "--model=models:/kqn@champion", "--out=out"], "Run kqn-dist tune first"),
        (["score", log_file, "--model=nowhere", "--out=out"], "No model at nowhere"),
        (["prepare", log_file, "--out=out", "--layout=excel"], "Unknown --layout"),
        (["prepare", log_file, "--out=out", "--detach"], "--address"),
        (["prepare", "s3://key:hunter22@bucket/log.csv", "--out=out"], "AWS_SECRET_ACCESS_KEY"),
    ]:
        line = refusal(*arguments)
        assert message in line
        assert "hunter22" not in line


def test_an_unexpected_failure_names_a_log_without_secrets(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "from-the-environment")

    def fail(*_):
        os.write(2, b"noise from-the-environment\n")
        raise RuntimeError("at postgresql://me:in-a-uri@host/db")

    monkeypatch.setattr("kqn_dist.data.simulation.simulate", fail)
    result = CliRunner().invoke(app, ["simulate", "--students=1", "--out=x.csv"])
    message, where = result.stderr.splitlines()
    assert (result.exit_code, message) == (1, "RuntimeError: at postgresql://me:***@host/db")
    log = Path(where.split()[-1]).read_text()
    assert "noise ***" in log
    assert "Traceback" in log
    assert "in-a-uri" not in log


def test_redaction():
    assert redact("http://a:p@ss/w@host/x and s3://bucket/a@b") == "http://a:***@host/x and s3://bucket/a@b"
    assert (
        redact("models:/kqn@champion at http://host:5000/x") == "models:/kqn@champion at http://host:5000/x"
    )


def test_names_are_not_markup_or_control_codes():
    file = write("log.csv", "user_id,[bold]s\x1b[2J,correct\n1,a,1\n")
    result = CliRunner().invoke(app, ["prepare", file, "--out=out", "--skill-col=[bold]s\x1b[2J"])
    assert "[bold]s [2J" in result.stdout
    assert result.stdout.splitlines()[-1] == "Next: kqn-dist tune out"


def test_the_grid():
    assert len(Spec().overridden(["epochs=5"]).points()) == 2
    points = Spec().overridden(["dim=32,64", "recipe=paper"], repeats=2).points()
    assert [[(s.dim, s.seed, s.batch_size) for s in point] for point in points] == [
        [(d, 0, 128), (d, 1, 128)] for d in (32, 64)
    ]


def test_every_spec_in_jobs_parses():
    sizes = {}
    for path in (ROOT / "jobs").glob("*.toml"):
        recipes = read_toml(str(path)).get("recipes")
        specs = (
            [Spec.of(table, name) for name, table in recipes.items()] if recipes else [Spec.read(str(path))]
        )
        sizes[path.stem] = [sum(map(len, spec.points())) for spec in specs]
    assert sizes == {"paper-grid": [54], "paper-test": [5], "paper-tables": [4, 2], "retrain": [4]}


@pytest.mark.slow
def test_placement(monkeypatch):
    from kqn_dist.cluster import placement
    from kqn_dist.cluster.placement import Capacity, Placement

    def place(shapes, trials, workers, gpus=None, cuda=True):
        nodes = [{"CPU": cpus, "GPU": gpus} for cpus, gpus in shapes]
        monkeypatch.setattr(placement, "live_nodes", lambda: nodes)
        monkeypatch.setattr("torch.backends.cuda.is_built", lambda: cuda)
        return Capacity.obtain(trials, workers, None, gpus).place(trials, nodes)

    monkeypatch.setattr(placement, "Autoscaler", lambda: Mock(may_add_nodes=False))
    assert place([(2, 0)], 4, 1) == Placement(1, 1, 0, 2)
    assert place([(8, 0)], 2, 1) == Placement(1, 4, 0, 2)
    assert place([(0, 0), (8, 1), (8, 1)], 9, 2) == Placement(2, 1, 1, 1)
    assert place([(0, 0), (8, 1), (8, 1)], 9, 2, cuda=False) == Placement(2, 1, 0, 8)
    assert place([(8, 1)], 9, 1, 0.25).at_once == 4
    for shapes, workers, gpus in [([(2, 0)], 3, None), ([(2, 0)], 1, 1), ([(8, 2)], 2, 0.5)]:
        with pytest.raises(InputError, match="--gpus-per-worker"):
            place(shapes, 1, workers, gpus)
    monkeypatch.setattr(placement, "live_nodes", lambda: [{"memory": 1e9}])
    with pytest.raises(InputError, match="no node with a CPU"):
        placement.require_cpu()


def test_a_local_ray_gets_a_home_and_environment_that_keep_it_on_the_machine(tmp_path, monkeypatch):
    write("user/.aws/credentials", "the user's")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    seen = {}

    def init(address, **options):
        seen.update(os.environ, address=address, **options)
        seen["files"] = [
            Path(name).expanduser().read_text()
            for name in ("~/ray_bootstrap_config.yaml", "~/.aws/credentials")
        ]

    monkeypatch.setitem(sys.modules, "ray", Mock(init=init))
    before = dict(os.environ)
    with session.connect(None):
        assert Path.home() == tmp_path / "user"
    assert seen["files"] == ["{}\n", "the user's"]
    assert (seen["address"], seen["include_dashboard"], seen["RAY_AUTH_MODE"]) == ("local", False, "token")
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert seen["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert (dict(os.environ), os.listdir("user")) == (before, [".aws"])
    assert Path("user/.aws/credentials").exists()


@pytest.mark.slow
def test_neither_library_is_imported_before_its_environment_is_set():
    code = """import json, os, sys
from kqn_dist.workflows import api
from kqn_dist.workflows import context
from kqn_dist.workflows import reporting
early = sorted({"ray", "mlflow"} & sys.modules.keys())
class Spy:
    def find_spec(name, *_):
        if name == "mlflow":
            keys = ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_MODEL_CATALOG_URI")
            early.append([os.environ.get(key) for key in keys])
            print(json.dumps(early), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Spy)
import kqn_dist.workflows.%s"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW")}
    for module in ("tuning", "scoring"):
        assert json.loads(python(code % module, env=env)) == [["true", ""]]
    assert (
        python(
            "import sys, kqn_dist.workflows.tuning, kqn_dist.workflows.scoring; print('ray' in sys.modules)"
        )
        == "False"
    )


@pytest.mark.slow
def test_kernels_are_cached_where_the_package_is_read_only(tmp_path):
    shutil.copytree(ROOT / "kqn_dist", "site/kqn_dist", ignore=shutil.ignore_patterns("__pycache__"))
    code = """from kqn_dist.ops.cpu import buffers
buffers.aligned(1)
print(buffers.__file__, len(buffers.aligned.stats.cache_hits))"""
    unshare = [program("unshare"), "--mount", *["--map-root-user"] * bool(os.geteuid())]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a read-only mount")
    command = [
        *unshare,
        "sh",
        "-c",
        'mount --bind -o ro site site && cd site && exec "$0" -c "$1"',
        sys.executable,
        code,
    ]
    outputs = [
        subprocess.check_output(
            command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}, text=True
        )
        for _ in range(2)
    ]
    assert [output.split() for output in outputs] == [
        [str(tmp_path / "site/kqn_dist/ops/cpu/buffers.py"), hits] for hits in "01"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pl.Datetime("ns", "Europe/Paris"), pl.Duration("ns")])
def test_prepare_loads_no_pandas_and_still_reads_nanoseconds(kind):
    times = pl.Series([1_700_000_000_000_000_002, 1_700_000_000_000_000_001]).cast(kind)
    log = pl.DataFrame({"student_id": "s", "skill_id": ["b", "a"], "correct": [1, 0], "timestamp": times})
    log.write_parquet("log.parquet")
    code = """import sys
from kqn_dist.cli.app import app
app(["prepare", "log.parquet", "--out=dataset", "--order-col=timestamp"], standalone_mode=False)
print(sorted({"pandas", "scipy.linalg"} & sys.modules.keys()))"""
    assert python(code) == "[]"
    assert pl.read_parquet("dataset/shards/*.responses.parquet")["correct"].to_list() == [False, True]
