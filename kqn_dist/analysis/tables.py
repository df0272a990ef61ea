"""A study as tables."""

import numpy as np
import polars as pl
from scipy.cluster.hierarchy import leaves_list

from kqn_dist.analysis import distances
from kqn_dist.analysis.study import Study

NEIGHBOURS = 5
ALL_PAIRS_SKILLS = 1448  # the most whose pairs fit a spreadsheet


def tables(study: Study) -> dict[str, pl.DataFrame]:
    main = study.subjects[0]
    model, usable = main.model, main.usable
    ids, names = pl.Series(model.skill_ids), pl.Series(model.skill_names)
    cluster = pl.repeat(None, len(ids), dtype=pl.Int64, eager=True).scatter(usable, study.labels)
    skills = pl.DataFrame(
        {
            "skill_id": ids,
            "skill_name": names,
            "responses": model.skill_responses,
            "cluster": cluster,
            "excluded": pl.Series([main.excluded.get(skill) for skill in model.skill_ids], dtype=pl.String),
        }
    )
    unused = np.setdiff1d(np.arange(len(ids)), usable)
    skills = skills[np.concatenate([usable[leaves_list(study.merges)], unused])]
    clusters = (
        skills.drop_nulls("cluster")
        .group_by("cluster")
        .agg(skills=pl.len(), responses=pl.col("responses").sum())
        .sort("cluster")
    )
    stability = pl.Series(
        "stability", [study.stability.get(c) for c in clusters["cluster"]], dtype=pl.Float64
    )

    vectors, influence = main.points("cosine"), main.points("influence")
    nearest = distances.neighbours(vectors, NEIGHBOURS)
    own, other = np.repeat(np.arange(len(usable)), nearest.shape[1]), nearest.ravel()
    cosine = np.maximum(1 - (vectors[own] * vectors[other]).sum(1), 0)
    found = {
        "skills": skills,
        "clusters": clusters.with_columns(stability),
        "neighbours": pl.DataFrame(
            {
                "skill_id": ids.gather(usable[own]),
                "skill_name": names.gather(usable[own]),
                "rank": np.tile(np.arange(1, nearest.shape[1] + 1), len(usable)),
                "neighbour_id": ids.gather(usable[other]),
                "neighbour_name": names.gather(usable[other]),
                "influence": np.linalg.norm(influence[own] - influence[other], axis=1),
                "cosine": cosine,
                "euclidean": np.sqrt(2 * cosine),
                "odds_ratio": distances.typical_odds_ratio(model, usable[own], usable[other]),
            }
        ),
        "linkages": pl.DataFrame(
            study.linkages, schema_overrides={"ari": pl.Float64, "silhouette": pl.Float64}
        ),
    }
    if len(usable) <= ALL_PAIRS_SKILLS:
        first, second = np.triu_indices(len(usable), 1)
        pairs = {"skill_a": ids.gather(usable[first]), "skill_b": ids.gather(usable[second])}
        measured = {d: distances.condensed(main.points(d), d).astype(np.float32) for d in distances.DISTANCES}
        found["distances"] = pl.DataFrame(pairs | measured)
    if study.mantel:
        found["comparisons"] = pl.DataFrame(study.comparisons)
        found["mantel"] = pl.DataFrame(study.mantel, schema_overrides={"rho": pl.Float64, "p": pl.Float64})
    return found


def odds_by_distance(study: Study, bands: int = 6) -> list[dict[str, float]]:
    """What a distance means: the median odds ratio of sampled pairs of skills, by their distance."""
    main = study.subjects[0]
    first, second = np.random.default_rng(0).choice(main.usable, (2, 5000))
    first, second = first[first != second], second[first != second]
    gaps = np.linalg.norm(main.model.skill_vectors[first] - main.model.skill_vectors[second], axis=1)
    odds, band = (
        distances.typical_odds_ratio(main.model, first, second),
        (gaps * bands / (gaps.max() + 1e-6)).astype(int),
    )
    return [
        {
            "euclidean": (gap := float(np.median(gaps[band == b]))),
            "cosine": gap**2 / 2,
            "odds_ratio": float(np.median(odds[band == b])),
        }
        for b in np.unique(band)
    ]
