"""Mantel tests, clustering, the report page and traces."""

import csv
import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score

import kqn_dist
from kqn_dist import InputError
from kqn_dist.analysis import clustering, distances, study, tracing
from kqn_dist.data import simulation
from kqn_dist.storage.locations import Location
from tests.helpers import cli, program, read, refusal, run, write

NAMES = ["<script>alert(1)</script>", "=1+1", "$x^2$", "分数的加法", 'Área "b" & c']


def matrices(seed, size=20, related=0.5, digits=6):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(size, 3))
    return [
        squareform(pdist(p).round(digits)) for p in (points, related * points + rng.normal(size=(size, 3)))
    ]


@pytest.mark.parametrize("method", ["pearson", "spearman"])
@pytest.mark.parametrize(("size", "digits"), [(7, 6), (23, 0), (150, 6)])
def test_mantel_equals_scikit_bio(method, size, digits):
    from skbio.stats.distance import mantel

    a, b = matrices(size, size, digits=digits)
    rho, p = kqn_dist.mantel(a, b, 4999, method=method)
    expected = mantel(a, b, method, 4999, seed=0)
    assert rho == pytest.approx(expected[0], abs=1e-9)
    assert p == pytest.approx(expected[1], abs=0.045)


def test_p_values_are_uniform_under_the_null():
    values = [kqn_dist.mantel(*matrices(seed, 12, related=0), 199, seed)[1] for seed in range(300)]
    assert stats.kstest(values, "uniform").pvalue > 0.01


def test_mantel_refuses_what_is_no_distance_matrix():
    a, b = matrices(0)
    for bad in (b[:5, :5], b[:, :5], np.triu(b), b + 1, b * np.nan, 1 - np.eye(20)):
        with pytest.raises(InputError):
            kqn_dist.mantel(a, bad)


@pytest.mark.parametrize("linkage", clustering.LINKAGES)
@pytest.mark.parametrize("distance", distances.PAPER_DISTANCES)
def test_distances_and_cuts_agree_with_scipy(model, linkage, distance):
    vectors = distances.points(model.saved, np.arange(12), distance)
    np.testing.assert_allclose(distances.condensed(vectors, distance), pdist(vectors, distance), atol=1e-6)
    merges = clustering.tree(vectors, distance, linkage)
    for count in (1, 4, 12):
        labels = clustering.cut(merges, count)
        assert labels[hierarchy.leaves_list(merges)].tolist() == sorted(labels)
        assert set(labels) == set(range(1, count + 1))
        if hierarchy.is_monotonic(merges):
            assert adjusted_rand_score(labels, hierarchy.fcluster(merges, count, "maxclust")) == 1


@pytest.mark.parametrize("features", [False, True])
def test_the_odds_ratio_is_that_of_the_students(log, features):
    model, students = kqn_dist.fit(log, features=features, rnn_hidden=20, epochs=4), read(log).shard(0)
    chosen = students.students["student_id"].filter(~students.is_validation())
    mastery = model.mastery(log.filter(pl.col("student_id").is_in(chosen.implode())), ["k1", "k2"])
    if features:
        mastery = mastery.filter(pl.col("attempts").sum().over("student_id") == 0)
    chance = mastery["probability"].to_numpy()
    logits = np.log(chance / (1 - chance)).reshape(-1, 2)
    expected = np.exp(np.sqrt(np.mean((logits[:, 0] - logits[:, 1]) ** 2)))
    assert distances.typical_odds_ratio(model.saved, np.array([0]), np.array([1])) == pytest.approx(
        [expected], rel=0.05 if features else 0.01
    )


def test_the_default_report_finds_simulated_concepts():
    kqn_dist.fit(pl.concat(simulation.simulate(1500, 20, concepts=4, seed=3)), rnn_hidden=32).save("model")
    truth = "skill_id,cluster\n" + "".join(
        f"k{k + 1},{c}\n" for k, c in enumerate(simulation.concept_of(20, 4))
    )
    result = cli("report", "--model=model", "--out=report", "--true-clusters", write("truth.csv", truth))
    assert result["ari"] > 0.9
    assert len(set(result["clusters"].values())) == 4
    assert len(result["linkages"]) == 15


def edited(model, folder, **changes):
    replace(model.saved, **changes).save(Location.of(folder))
    return folder


def test_comparisons_align_by_id_and_ignore_how_work_is_divided(model, models, monkeypatch):
    tensors = {
        name: t.flip(0) if name.endswith(("response_rows", "skill_rows", "priors", "trust")) else t
        for name, t in model.saved.network.state_dict().items()
    }
    flipped = edited(
        model,
        "flipped",
        network=model.saved.network.from_tensors(tensors),
        skill_ids=["new", *model.skill_ids[-2::-1]],
    )
    arguments = [
        "report",
        "--model",
        models["lstm"],
        "--compare",
        flipped,
        models["gru"],
        "--clusters=3",
        "--overwrite",
        "--out=report",
    ]
    result = cli(*arguments)
    same = [row for row in result["mantel"] + result["comparisons"] if row["b"] == "flipped"]
    assert len(same) == 6
    for row in same:
        assert (row["skills"], row.get("rho", 1), row.get("p", 0.001), row.get("xi", 0)) == pytest.approx(
            (11, 1, 0.001, 0), abs=1e-6
        )
    vectors = [kqn_dist.load(folder).saved.skill_vectors for folder in models.values()]
    test = next(
        t
        for t in result["mantel"]
        if (t["a"], t["b"], t["metric"]) == (*map(str, models.values()), "euclidean")
    )
    assert (test["rho"], test["p"]) == pytest.approx(
        kqn_dist.mantel(*(squareform(pdist(v)) for v in vectors)), abs=1e-5
    )
    assert run(*arguments, "--address=local")["mantel"] == result["mantel"]
    monkeypatch.setattr(study, "_PERMUTATION_BLOCK", 77)
    assert cli(*arguments)["mantel"] == result["mantel"]


def test_a_model_compared_with_itself_has_two_labels(models):
    result = cli(
        "report", "--model", models["gru"], "--compare", models["gru"], "--out=out", "--permutations=9"
    )
    test, name = result["mantel"][0], Path(models["gru"]).name
    assert [result["models"][test[side]] for side in "ab"] == [f"{name} (1)", f"{name} (2)"]
    assert f"{name} (1)<br>{name} (2)" in Path("out/report.html").read_text()


def test_clear_errors(model, models, log_file):
    other = edited(model, "other", skill_ids=["k1", "k2", *"abcdefghij"])
    assert "share 2" in refusal("report", "--model", models["gru"], "--compare", other, "--out=out")
    assert "more than the 12" in refusal("report", "--model", models["gru"], "--clusters=13", "--out=out")
    assert "no student 'nobody'" in refusal(
        "trace", log_file, "--model", other, "--student=nobody", "--out=x.png"
    )
    assert not os.path.exists("out")


@pytest.fixture
def awkward(model):
    """A model with awkward names, a rare skill, and a skill whose vector is zero."""
    network = model.saved.network.from_tensors(model.saved.network.state_dict())
    with torch.no_grad():
        network.skill_rows[11], network.skill_output.bias[:] = -99, -1e-4
    return edited(
        model, "awkward", network=network, skill_names=NAMES + [""] * 7, skill_responses=[99] * 10 + [3, 99]
    )


def test_the_page_in_a_browser(awkward, models):
    from playwright.sync_api import sync_playwright

    result = cli("report", "--model", awkward, "--compare", models["gru"], "--out=report")
    assert result["excluded"] == {"k11": "few responses", "k12": "all-zero vector"}
    with open("report/skills.csv", encoding="utf-8-sig") as file:
        assert {row["skill_name"] for row in csv.DictReader(file)} == {"", "'=1+1", *NAMES} - {"=1+1"}
    assert set(NAMES) < set(pl.read_parquet("report/skills.parquet")["skill_name"])
    events, address = [], Path("report/report.html").absolute().as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, events.append)
        page.on(
            "request",
            lambda request: (
                request.url == address or request.url.startswith("data:") or events.append(request)
            ),
        )
        page.goto(address)
        text = page.inner_text("body")
        assert not re.search(r"\b(nan|NaN|inf|None)\b", re.sub(r"base64,[^\"]*", "", page.content()))
        assert "left out: all-zero vector" in text
        rows = page.locator("#skills tbody tr:visible")
        assert rows.count() == 12
        for name, typed in zip(NAMES, ["<SCRIPT", "=1+", "$x^", "分数", "area"], strict=True):
            page.fill("#search", typed)
            assert rows.locator("td:first-child bdi").all_inner_texts() == [name]
            assert page.locator("#tree .found").all_text_contents() == [name]
        page.fill("#search", "")
        page.click("#skills th:has-text('Responses')")
        assert rows.locator("td.n").all_inner_texts() == ["3"] + ["99"] * 11
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.evaluate("scrollTo(0, 0)")
            assert page.locator("#search").bounding_box()["y"] < 800
            boxes = [label.bounding_box() for label in page.locator("#map text:visible").all()]
            assert boxes
            for a, b in itertools.combinations(boxes, 2):
                assert any(
                    a[at] + a[size] <= b[at] + 1 or b[at] + b[size] <= a[at] + 1
                    for at, size in (("x", "width"), ("y", "height"))
                )
        page.emulate_media(media="print")
        assert page.evaluate(
            "[...document.querySelectorAll('.scroll')].every(e => e.scrollHeight <= e.clientHeight + 1)"
        )
    assert events == []


def test_a_trace_is_the_students_mastery_step_by_step(model, log):
    rows = log.filter(student_id="s3")
    trace = tracing.trace_of(model.saved, read(log), "s3", None)
    for step in (0, len(rows) - 1):
        expected = model.mastery(rows.head(step + 1), trace.skills)["probability"]
        np.testing.assert_allclose(trace.probabilities[:, step], expected, atol=1e-5)
    assert [trace.skills[row] for row in trace.practised.argmax(0)] == rows["skill_id"].to_list()


@pytest.mark.parametrize("length", [30, 1000])
def test_trace_files_keep_names_as_text(awkward, length):
    simulation.write(simulation.simulate(1, 12, mean_length=length, skew=0), Location.of("log.csv"))
    arguments = ["trace", "log.csv", "--model", awkward, "--student=s1"]
    assert cli(*arguments, "--out=trace.svg", "--skills=k1,k2,k3,k4,k5")["attempts"] == length
    texts = {
        element.text for element in ElementTree.parse("trace.svg").iter("{http://www.w3.org/2000/svg}text")
    }
    assert {f"{name} (k{number})" for number, name in enumerate(NAMES, 1)} <= texts
    cli(*arguments, "--out=trace.png", "--skills=k1,k2,k3")
    assert Path("trace.png").read_bytes().startswith(b"\x89PNG")
