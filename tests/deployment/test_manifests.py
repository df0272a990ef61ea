"""The manifests against a real API server, the Compose file, and the installed package."""

import gzip
import json
import os
import re
import subprocess
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

from kqn_dist.cli.app import app
from tests.deployment.manifests import OVERLAYS, pod_specs, rendered
from tests.helpers import ROOT, SMALL, Service, answers, free_port, program, wait_until, write


@pytest.fixture(scope="module")
def kubectl(assets, tmp_path_factory):
    folder, (client, peer, secure) = tmp_path_factory.mktemp("kubernetes"), (free_port() for _ in range(3))
    store = f"http://127.0.0.1:{client}"
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "sa.key"], check=True)

    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "tests",
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "users": [{"name": "tests", "user": {"token": "test-token"}}],
        "clusters": [
            {
                "name": "tests",
                "cluster": {"server": f"https://127.0.0.1:{secure}", "insecure-skip-tls-verify": True},
            }
        ],
    }
    (folder / "config").write_text(json.dumps(config))
    env = {
        "KUBECONFIG": str(folder / "config"),
        "KUBECACHEDIR": str(folder / "cache"),
        "PATH": f"{Path(program('kubectl')).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def kubectl(*arguments, stdin="", script="kubectl"):
        return subprocess.run([script, *arguments], input=stdin, capture_output=True, text=True, env=env)

    etcd = [
        program("etcd"),
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    server = f"""--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={secure} --authorization-mode=RBAC
        --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv
        --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=sa.key
        --service-account-signing-key-file=sa.key --service-cluster-ip-range=10.96.0.0/24
        --disable-admission-plugins=ServiceAccount"""
    with (
        Service(etcd, folder / "etcd", ready=lambda: answers(f"{store}/health") == 200),
        Service(
            [program("kube-apiserver"), *server.split()],
            folder,
            ready=lambda: kubectl("get", "--raw=/readyz").stdout == "ok",
        ),
    ):
        for definition in (assets / "kuberay").glob("*.yaml.gz"):
            kubectl(
                "apply", "--server-side", "-f-", stdin=gzip.decompress(definition.read_bytes()).decode()
            ).check_returncode()
        wait_until(lambda: kubectl("wait", "--for=condition=Established", "crd", "--all").returncode == 0)
        yield kubectl


@pytest.mark.services
def test_starting_a_job_leaves_the_others_running(kubectl):
    def start(job):
        started = kubectl(ROOT / "k8s/overlays/cpu", job, script=ROOT / "k8s/start-job.sh")
        assert started.returncode == 0, started.stderr
        jobs = json.loads(kubectl("get", "rayjobs", "-n=kqn-dist", "-o=json").stdout)["items"]
        return {job["metadata"]["name"]: job["metadata"]["uid"] for job in jobs if not job["spec"]["suspend"]}

    start("kqn-tune")
    first, again = start("kqn-score"), start("kqn-score")
    assert first.keys() == again.keys() == {"kqn-tune", "kqn-score"}
    assert [name for name in first if first[name] != again[name]] == ["kqn-score"]


@pytest.mark.services
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_overlay_applies_and_its_pods_are_restricted(kubectl, overlay):
    applied = kubectl("apply", "-k", ROOT / "k8s/overlays" / overlay)
    assert (applied.returncode, applied.stderr) == (0, "")
    assert len(applied.stdout.splitlines()) == len(rendered(overlay))

    def create(*specs):
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{i}"}, "spec": s}
            for i, s in enumerate(specs)
        ]
        return kubectl(
            "create",
            "-n=kqn-dist",
            "--dry-run=server",
            "-f-",
            stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}),
        )

    specs = list(pod_specs(rendered(overlay)))
    # A StatefulSet's pods get a volume for each claim template.
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    created = create(*(spec | {"volumes": [*spec.get("volumes", []), claim]} for spec in specs))
    assert (created.returncode, created.stderr, len(created.stdout.splitlines())) == (0, "", len(specs))
    assert (
        "violates PodSecurity"
        in create(specs[0] | {"securityContext": {}, "volumes": [*specs[0].get("volumes", []), claim]}).stderr
    )


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_what_the_api_server_does_not_check(overlay):
    items = rendered(overlay)
    cluster = items["RayCluster", "kqn"]["spec"]
    assert cluster["authOptions"]["mode"] == "token"
    assert all(g["minReplicas"] <= g["replicas"] <= g["maxReplicas"] for g in cluster["workerGroupSpecs"])
    assert ("nvidia.com/gpu" in json.dumps(cluster)) == (overlay == "gpu")
    for (kind, _), item in items.items():
        assert kind not in ("Secret", "Ingress")
        assert kind != "Service" or item["spec"].get("type", "ClusterIP") == "ClusterIP"
        assert kind != "RayJob" or item["spec"]["rayClusterSpec"] == cluster
    for spec in pod_specs(items):
        for container in spec["containers"]:
            assert {"cpu", "memory"} <= container["resources"]["requests"].keys() & container["resources"][
                "limits"
            ].keys()
            assert (
                spec.get("restartPolicy") == "Never"
                or {"readinessProbe", "livenessProbe"} <= container.keys()
            )
            assert all(
                "value" not in e
                for e in container.get("env", [])
                if re.search("PASSWORD|TOKEN|SECRET", e["name"])
            )


def test_pins_are_the_one_source_of_versions():
    pins = dict(
        re.findall(r"^([\w.-]+)==(\S+)$", (ROOT / "constraints.txt").read_text().lower(), re.MULTILINE)
    )
    assert re.findall(
        r'rayVersion: "(.*?)"', "".join(path.read_text() for path in ROOT.glob("k8s/**/*.yaml"))
    ) == [pins["ray"]]
    assert (
        f"FROM python:{(ROOT / '.python-version').read_text().strip()}-"
        in (ROOT / "deploy/Dockerfile").read_text()
    )
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        assert pins[Requirement(text).name] in Requirement(text).specifier


def test_compose_file_validates_and_has_no_default_secret():
    command = [
        program("docker-compose"),
        "--env-file=/dev/null",
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format=json",
    ]
    secrets = dict.fromkeys(
        ["POSTGRES_PASSWORD", "MLFLOW_PASSWORD", "MLFLOW_SESSION_KEY", "RAY_AUTH_TOKEN"], "secret"
    )
    services = json.loads(subprocess.check_output(command, env=os.environ | secrets))["services"]
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == [
        "127.0.0.1"
    ] * 2
    built = [service["image"] for service in services.values() if "build" in service]
    assert built == [services["ray"]["image"]]
    for name in secrets:
        assert (
            name
            in subprocess.run(
                command, env=os.environ | secrets | {name: ""}, capture_output=True, text=True
            ).stderr
        )


@pytest.mark.ray
def test_the_installed_package_runs_the_main_job(log_file):
    if "KQN_TEST_INSTALL" not in os.environ:
        pytest.skip("KQN_TEST_INSTALL does not name a clean install, which .ci/run makes")
    install = Path(os.environ["KQN_TEST_INSTALL"])

    def kqn(*arguments, **env):
        command = [install / "venv/bin/kqn-dist", *arguments, "--json"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
        return json.loads(done.stdout)

    def files(package):
        return {
            path.relative_to(package): path.read_bytes()
            for path in package.rglob("*")
            if path.is_file() and "__pycache__" not in path.parts
        }

    assert (
        files(install / "from-git/kqn_dist")
        == files(next(install.glob("venv/lib/*/site-packages/kqn_dist")))
        == files(install / "source/kqn_dist")
    )
    assert kqn("tune", log_file, *SMALL, "--set=epochs=2")["registered"]["champion"]
    assert kqn("score", log_file, "--model=models:/kqn@champion", "--out=scores")["students"] == 300
    assert len(kqn("report", "--model=models:/kqn@champion", "--out=report")["clusters"]) == 12


@pytest.mark.services
def test_the_monthly_job_is_suspended_and_promotes_only_if_better(monkeypatch):
    items, requests = rendered("cpu"), []
    job = items["CronJob", "kqn-monthly"]
    assert job["spec"]["suspend"] is True
    Path(write("bin/kqn-dist", '#!/bin/sh\nprintf "%s\\n" "$@"\n')).chmod(0o755)
    env = items["ConfigMap", "kqn-settings"]["data"] | {"PATH": f"bin:{os.environ['PATH']}"}
    words = subprocess.check_output(
        next(pod_specs(job))["containers"][0]["command"], env=env, text=True
    ).splitlines()
    monkeypatch.setattr("kqn_dist.cli.remote.submit", lambda _, values: requests.append(values))
    assert CliRunner().invoke(app, words).exit_code == 0
    [request], first = requests, datetime.now(UTC).date().replace(day=1)
    assert (request["promote_if_better"], request["promote"], request["resume"]) == (True, False, True)
    assert (request["test_since"], request["name"]) == (str(first - timedelta(14)), f"monthly-{first:%Y-%m}")
