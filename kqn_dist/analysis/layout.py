"""Where a report's figures put things. The page and the figure files draw the same layout."""

import colorsys
import functools
import unicodedata
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_hex, to_rgb
from scipy.cluster.hierarchy import leaves_list
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from kqn_dist.analysis import distances
from kqn_dist.analysis.distances import Array
from kqn_dist.analysis.figures import shortened
from kqn_dist.analysis.replication import DOES_NOT
from kqn_dist.analysis.study import Study
from kqn_dist.core.batch import Flags, Ints

FONT_PIXELS = 12
_COLOURS = ("#1f77b4", "#e6720d", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#d152a8")
_HEAT_PIXELS = 1400
_TSNE_SKILLS = 3000
_LABELS_TRIED = 400


def colour(cluster: int) -> str:
    return _palette()[(cluster - 1) % len(_palette())]


@functools.cache
def _palette() -> list[str]:
    """After the first few, each is the colour of a grid that is least like those before it."""
    grid = np.array(
        [
            colorsys.hls_to_rgb(hue / 24, light, strength)
            for hue in range(24)
            for light in (0.2, 0.4, 0.6)
            for strength in (0.3, 0.9)
        ]
    )
    chosen = [to_rgb(known) for known in _COLOURS]
    for _ in grid:
        chosen.append(tuple(grid[cdist(grid, chosen).min(1).argmax()]))
    return [to_hex(each) for each in chosen]


@dataclass(frozen=True)
class Label:
    """A skill's name on the map. Its left edge and its middle are (`dx`, `dy`) pixels from the point."""

    skill: int
    text: str
    dx: float
    dy: float


@dataclass(frozen=True)
class Layout:
    """Of the usable skills, in the dendrogram's order."""

    names: list[str]
    clusters: Ints
    doubtful: Flags  # in a cluster that does not replicate
    responses: Ints
    places: Array  # on the map, in the unit square, with y downwards
    method: str  # of the map
    branches: dict[str, list[tuple[float, ...]]]  # by colour: the children's x and y, and the parent's x
    heat: Array  # the distances, of an even sample where skills are many
    heat_range: tuple[float, float]

    @classmethod
    def of(cls, study: Study) -> Layout:
        main, order, distance = study.subjects[0], leaves_list(study.merges), study.choices.distance
        model, skills, vectors = main.model, main.usable[order], main.points(distance)[order]
        sample = np.linspace(0, len(order) - 1, min(len(order), _HEAT_PIXELS)).round().astype(int)
        heat = distances.square(vectors[sample], distance)
        low, high = np.quantile(heat[np.triu_indices(len(heat), 1)], [0.01, 0.99])
        return cls(
            [model.skill_names[skill] or model.skill_ids[skill] for skill in skills],
            study.labels[order],
            np.isin(study.labels[order], [c for c, verdict in study.verdicts.items() if verdict == DOES_NOT]),
            np.array(model.skill_responses)[skills],
            *_map(vectors, distance),
            _branches(study, order.astype(np.int64)),
            heat,
            (float(low), float(high) + 1e-9),
        )

    def labels(self, width: int, height: int) -> list[Label]:
        """As many names as fit on a map of this many pixels, or a wider one, without touching each other.

        Each cluster's most practised skill goes first. Names keep off the points too, unless those are many.
        """
        points = self.places * (width, height)
        taken = np.hstack([points - 5, points + 5])[: len(points) * (len(points) <= _LABELS_TRIED)]
        order = np.lexsort((-self.responses, self.doubtful))
        leaders = order[np.sort(np.unique(self.clusters[order], return_index=True)[1])]
        labels, half = [], FONT_PIXELS * 0.65
        most = _LABELS_TRIED if len(taken) else width // 20
        for skill in list(dict.fromkeys([*leaders.tolist(), *order.tolist()]))[:most]:
            text, (x, y) = shortened(self.names[skill], 20 if width < 500 else 30), points[skill]
            length = _width(text)
            sides = [(dx, dy) for dy in (0, -10, 10) for dx in (7, -7 - length)]
            for dx, dy in (*sides, (-length / 2, -14), (-length / 2, 14)):
                box = np.array([x + dx, y + dy - half, x + dx + length, y + dy + half])
                inside = box.min() >= 0 and box[2] <= width and box[3] <= height
                if inside and not ((taken[:, :2] < box[2:]) & (taken[:, 2:] > box[:2])).all(1).any():
                    taken = np.vstack([taken, box])
                    labels.append(Label(skill, text, dx, dy))
                    break
        return labels


def _width(text: str) -> float:
    """In pixels, generously: the reader's font is not known."""

    def ems(character: str) -> float:
        if character in "mwMW%@…<>=+&" or unicodedata.east_asian_width(character) in "WF":
            return 1.0
        return 0.42 if character in " .,:;'()-fijlrtI" else 0.78 if character.isupper() else 0.64

    return FONT_PIXELS * sum(map(ems, text))


def _map(vectors: Array, distance: str) -> tuple[Array, str]:
    if np.ptp(vectors, axis=0).max() < 1e-9 or vectors.shape[1] < 2:
        return np.full((len(vectors), 2), 0.5), "principal components"
    places, method = PCA(2, random_state=0).fit_transform(vectors), "principal components"
    if 10 <= len(vectors) <= _TSNE_SKILLS:
        start, perplexity = places / places[:, 0].std() * 1e-4, min(30, len(vectors) / 3)
        tsne = TSNE(perplexity=perplexity, max_iter=500, metric="precomputed", init=start, random_state=0)
        places, method = tsne.fit_transform(distances.square(vectors, distance)), "t-SNE"
    return 0.04 + 0.92 * (places - places.min(0)) / np.maximum(np.ptp(places, axis=0), 1e-9), method


def _branches(study: Study, order: Ints) -> dict[str, list[tuple[float, ...]]]:
    """x runs from 0 at the root to 1, on a square-root scale, and y counts leaves."""
    tallest = max(study.merges[:, 2].max(), 1e-12)
    nodes = [(1.0, row + 0.5, int(label)) for row, label in zip(np.argsort(order), study.labels, strict=True)]
    branches: dict[str, list[tuple[float, ...]]] = {}
    for left, right, height, _ in study.merges:
        (x1, y1, first), (x2, y2, second) = nodes[int(left)], nodes[int(right)]
        x, cluster = 1 - (height / tallest) ** 0.5, first if first == second else 0
        nodes.append((x, (y1 + y2) / 2, cluster))
        branches.setdefault(colour(cluster) if cluster else "#777777", []).append((x1, y1, x2, y2, x))
    return branches
