"""The report as one HTML page that needs nothing else. Its figures are SVG, with real text."""

import base64
import hashlib
import io
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.image import imsave
from scipy.cluster.hierarchy import leaves_list
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from kqn_dist.analysis import distances
from kqn_dist.analysis.distances import Array
from kqn_dist.analysis.study import Study
from kqn_dist.analysis.tables import odds_by_distance

_COLOURS = (
    "#1f77b4",
    "#e6720d",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#d152a8",
    "#0fa3b1",
    "#9a9b12",
    "#393b79",
    "#637939",
    "#a55194",
)
_HEAT_PIXELS = 1400
_TSNE_SKILLS = 3000


def colour(cluster: int) -> str:
    return _COLOURS[(cluster - 1) % len(_COLOURS)]


def _number(value: float | None, digits: int = 2) -> str:
    return "–" if value is None else f"{value:,.{digits}f}"


def render(study: Study, tables: Mapping[str, pl.DataFrame]) -> str:
    main, order = study.subjects[0], leaves_list(study.merges)
    vectors = main.points(study.choices.distance)[order]
    skills = tables["skills"].to_dicts()  # in the dendrogram's order, and then those left out
    near = tables["neighbours"].rows_by_key("skill_id", named=True)
    for skill in skills:
        skill |= {
            "label": skill["skill_name"] or skill["skill_id"],
            "neighbours": near.get(skill["skill_id"], []),
        }
    for skill, (x, y) in zip(skills, _map(vectors), strict=False):
        skill |= {"x": x, "y": y}
    clusters = tables["clusters"].to_dicts()
    for cluster in clusters:
        members = [skill for skill in skills if skill["cluster"] == cluster["cluster"]]
        cluster["members"] = sorted(members, key=lambda skill: -skill["responses"])
    script = files(__package__).joinpath("templates/report.js").read_text("utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kqn_dist.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"colour": colour, "number": _number}
    return environment.get_template("report.html").render(
        study=study,
        skills=skills,
        placed=skills[: len(order)],
        clusters=clusters,
        branches=_branches(study, order),
        heat=_heat_map(vectors, study.choices.distance),
        map_method="t-SNE" if 10 <= len(order) <= _TSNE_SKILLS else "principal components",
        odds=odds_by_distance(study),
        tables=list(tables),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _map(vectors: Array) -> Array:
    """Places in the unit square."""
    if np.ptp(vectors, axis=0).max() < 1e-9 or vectors.shape[1] < 2:
        return np.full((len(vectors), 2), 0.5)
    if 10 <= len(vectors) <= _TSNE_SKILLS:
        places = TSNE(perplexity=min(30, len(vectors) / 3), max_iter=500, random_state=0).fit_transform(
            vectors
        )
    else:
        places = PCA(2, random_state=0).fit_transform(vectors)
    return np.asarray((places - places.min(0)) / np.maximum(np.ptp(places, axis=0), 1e-9))


def _branches(study: Study, order: Any) -> dict[str, str]:
    """The dendrogram as one SVG path a colour. x runs from 0 at the root to 1, and y counts leaves."""
    tallest = max(study.merges[:, 2].max(), 1e-12)
    nodes = [(1.0, row + 0.5, int(label)) for row, label in zip(np.argsort(order), study.labels, strict=True)]
    paths: dict[str, list[str]] = {}
    for left, right, height, _ in study.merges:
        (x1, y1, first), (x2, y2, second), x = (
            nodes[int(left)],
            nodes[int(right)],
            1 - (height / tallest) ** 0.5,
        )
        cluster = first if first == second else 0
        nodes.append((x, (y1 + y2) / 2, cluster))
        paths.setdefault(colour(cluster) if cluster else "#777", []).append(
            f"M{x1:.3f} {y1:.2f}H{x:.3f}V{y2:.2f}H{x2:.3f}"
        )
    return {stroke: "".join(parts) for stroke, parts in paths.items()}


def _heat_map(vectors: Array, distance: str) -> dict[str, Any]:
    sample = vectors[:: -(-len(vectors) // _HEAT_PIXELS)]
    square, image = distances.between(sample, sample, distance), io.BytesIO()
    low, high = np.quantile(square[np.triu_indices(len(square), 1)], [0.01, 0.99])
    imsave(image, square, low, high + 1e-9, "viridis", "png", metadata={"Software": None})  # type: ignore[dict-item]
    return {"png": base64.b64encode(image.getvalue()).decode(), "low": low, "high": high}
