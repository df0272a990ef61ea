"""The rendered manifests, and what their containers would see."""

import functools
import re
import subprocess

import yaml

from tests.helpers import ROOT, program

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())


@functools.cache
def rendered(overlay):
    text = subprocess.check_output(
        [program("kubectl"), "kustomize", ROOT / "k8s/overlays" / overlay], text=True
    )
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text)}


def pod_specs(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from pod_specs(inner)


def container(value):
    return next(pod_specs(value))["containers"][0]


def environment(container, sources):
    """As the kubelet builds it, from ConfigMaps and Secrets by name."""
    env = {}
    for entry in container.get("envFrom", []):
        env |= sources[next(iter(entry.values()))["name"]]
    for entry in container.get("env", []):
        reference = next(iter(entry.get("valueFrom", {}).values()), None)
        env[entry["name"]] = sources[reference["name"]][reference["key"]] if reference else entry["value"]
    return env


def command(container, env):
    return [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in container["command"]]
