"""The report as one HTML page that needs nothing else. Its figures are SVG, with real text."""

import base64
import hashlib
import io
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
import polars as pl
from markupsafe import Markup
from matplotlib.image import imsave

from kqn_dist.analysis.layout import Layout, colour
from kqn_dist.analysis.naming import Identity
from kqn_dist.analysis.replication import REPLICATES
from kqn_dist.analysis.study import Study
from kqn_dist.analysis.tables import odds_by_distance
from kqn_dist.core.wording import counted

_MAP_HEIGHT = 520
_MAP_WIDTHS = {"narrow": 320, "medium": 660, "wide": 1100}  # the least at which the style sheet shows each
_SHOWN_PAIRS = 100


def _number(value: float | None, digits: int = 2) -> str:
    return "–" if value is None else f"{value:z,.{digits}f}"


def render(
    study: Study,
    identities: Sequence[Identity],
    layout: Layout,
    tables: Mapping[str, pl.DataFrame],
    figures: Sequence[str],
) -> str:
    skills = tables["skills"].to_dicts()  # in the dendrogram's order, and then those left out
    near = tables["neighbours"].rows_by_key("skill_id", named=True)
    for skill in skills:
        skill |= {
            "label": skill["skill_name"] or skill["skill_id"],
            "neighbours": near.get(skill["skill_id"], []),
        }
    clusters = tables["clusters"].to_dicts()
    for cluster in clusters:
        members = [skill for skill in skills if skill["cluster"] == cluster["cluster"]]
        cluster["members"] = sorted(members, key=lambda skill: -skill["responses"])
    pairs, heat = tables.get("pairs", pl.DataFrame()), io.BytesIO()
    imsave(heat, layout.heat, *layout.heat_range, "viridis", "png", metadata={"Software": None})  # type: ignore[dict-item]
    script = files(__package__).joinpath("templates/report.js").read_text("utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kqn_dist.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"colour": colour, "number": _number, "counted": counted}
    return environment.get_template("report.html").render(
        study=study,
        models=identities,
        titles={subject.name: it.title for subject, it in zip(study.subjects, identities, strict=True)},
        skills=skills,
        placed=skills[: len(layout.names)],
        clusters=clusters,
        sure=[cluster for cluster in clusters if cluster["verdict"] == REPLICATES],
        unsure=[cluster for cluster in clusters if cluster["verdict"] != REPLICATES],
        pairs=pairs.head(_SHOWN_PAIRS).to_dicts(),
        pair_count=len(pairs),
        layout=layout,
        map_height=_MAP_HEIGHT,
        labels={name: layout.labels(width, _MAP_HEIGHT) for name, width in _MAP_WIDTHS.items()},
        heat=base64.b64encode(heat.getvalue()).decode(),
        odds=odds_by_distance(study),
        tables=list(tables),
        figures=figures,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
