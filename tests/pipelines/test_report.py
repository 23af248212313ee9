import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scored_runs import grounding_run
from support import run_extract

from roicache.cache_schema import AnnotationSet, Images, Objects, Recipe, write_features
from roicache.pipelines.report.album import Album, add_mask
from roicache.pipelines.report.cards import whole_words
from roicache.pipelines.report.page import write_report
from roicache.pipelines.report.slices import slice_results
from roicache.pipelines.results.scored import ScoredRun
from roicache.runtime import files

HOSTILE = "</h3><script>document.title='ran'</script><img src=x> {{ 7 * 7 }} star"


@pytest.fixture
def hostile_report(cli, data, tiny, mattnet_run):
    refs = pickle.loads((path := data / "refcoco/refs(unc).p").read_bytes())
    path.write_bytes(pickle.dumps([{**ref, "sentences": [{"sent": HOSTILE}]} for ref in refs]))
    run_extract(data, "c", tiny, detect=True, limit=10)
    assert cli("eval-refcoco", "--run", shutil.copytree(mattnet_run, "run"), "--cache", "c").code == 0
    return Path(cli("report", "--run", "run", "--cache", "c").out.strip())


def test_a_report_keeps_text_as_text_and_does_without_images(cli, hostile_report, data):
    page = hostile_report.read_text()
    assert "<script" not in page and "{{ 7 * 7 }}" in page and "image/jpeg" in page and "not measured here" in page
    assert '"warning">refcoco has changed since the run was trained' in page and str(data.parent) not in page
    shutil.rmtree(data)
    for cache in ("c", "gone"):
        cli("report", "--run", "run", "--cache", cache)
        bare = hostile_report.read_text()
        assert "image/jpeg" not in bare and bare.count("<article") == page.count("<article") > 0


def test_reports_of_an_sta_run_and_of_a_cache(cli, sta_run, scene_cache):
    cli("eval-sta", "--run", shutil.copytree(sta_run, "run"), "--limit", 10)
    page = Path(cli("report", "--run", "run").out.strip()).read_text()
    assert all(text in page for text in ("OA map", "Transfers", "predicate bias", "Overlap ratio", "Recall by type"))
    assert all(f"<th>{cut}</th>" in page for cut in ("Predicate", "Subject&#39;s category"))
    page = Path(cli("report", "--cache", scene_cache).out.strip()).read_text()
    assert "vg.detections" in page and str(Path(scene_cache).parent) not in page


def test_slices_by_hand():
    runs = {
        "a": ScoredRun(grounding_run("a", [1, 0, 1, 0, 1, 0, 1, 1], sentence="thing {} next to the tree")),
        "b": ScoredRun(grounding_run("b", [0] * 7 + [1], sentence="thing {} next to the tree")),
    }
    (sliced,) = slice_results(Album(None, None), runs)
    cuts = {cut.title: {name: [each.value for each in shares] for name, shares in cut.lines} for cut in sliced.cuts}
    assert cuts == {
        "Category": {"cat": [100, 0], "dog": [25, 25]},
        "Sentence length": {"5-7 words": [62.5, 12.5]},
        "Wording": {"by another object": [62.5, 12.5]},
        "Box size": {
            "under 12 px": [50, 0],
            "12 to 14 px": [50, 0],
            "14 to 15 px": [100, 0],
            "15 px or more": [pytest.approx(200 / 3), pytest.approx(100 / 3)],
        },
    }


def test_runs_of_ones_own_models_stand_side_by_side(cli):
    why = {"reasons": {"looks like it": 1.5, "position": -0.25}, "no_match": 0.125, "runner_up": [1, 1, 5, 5]}
    grounding_run("runs/a", [1, 1, 0, 0], line=why), grounding_run("runs/b", [1, 0, 1, 0])
    page = Path(cli("report", "--run", "runs/a", "--run", "runs/b").out.strip()).read_text()
    assert "Runs a, b" in page and "Side by side" in page
    assert [page.count(f'"card {outcome}"') for outcome in ("right", "mixed", "wrong")] == [1, 2, 1]
    alone = write_report("runs/a").read_text()
    assert all(text in alone for text in ("looks like it", "-0.25", "nothing matches: 0.12", "box other rival"))
    grounding_run("runs/c", [1, 0])
    assert "scored on different data" in write_report(["runs/a", "runs/c"]).read_text()


def test_stored_word_pieces_become_the_sentences_words():
    pieces = ["[CLS]", "cafe", "back", "##pa", "##ck", "[UNK]", "[SEP]"]
    line = {"sentence": "Café backpack ꙮ", "words": pieces, "word_attention": {"subject": [1, 2, 4, 8, 16, 32, 64]}}
    whole = whole_words(line)
    assert (whole["words"], whole["word_attention"]) == (["café", "backpack", "ꙮ"], {"subject": [2, 28, 32]})


@pytest.mark.parametrize("size", [(1, 5000), (5000, 1), (900, 600)])
def test_a_tiny_box_gets_a_close_up_even_on_a_sliver(tmp_path, size):
    Image.new("RGB", size, "red").save("thin.png")
    dataset = AnnotationSet(
        name="thin",
        images=Images(id=["1"], file=["thin.png"]),
        objects=Objects(image=[0], box=[(0, 0, 1, 1)]),
        root=str(tmp_path),
    )
    cache = write_features(
        "c", dataset, lambda path, objects: {"x": np.ones((1, 1, 1, 2))}, Recipe(taps={"x": (1, 1, 2)})
    )
    picture = Album(cache, None).picture("thin", "1", [("truth", (0, 0, 1, 1))], zoom=1)
    add_mask(picture, "[[0, 0, 1, 0, 1, 1, 0, 1]]")
    (close_up,) = picture.close_ups
    assert close_up.photo and close_up.view == [0, 0, *np.minimum(size, 16)] and 0.25 <= picture.aspect <= 4
    assert "image/jpeg" in write_report(cache="c").read_text()


def test_a_report_replaces_only_a_report_and_only_whole(cli, monkeypatch):
    page = write_report(grounding_run("a", [1, 0]))
    before = page.read_text()
    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", lambda path: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        assert cli("report", "--run", "a").code == 1 and page.read_text() == before
    page.write_text("my own page")
    assert "left alone" in cli("report", "--run", "a").err and page.read_text() == "my own page"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_the_filter_works_and_nothing_else_loads(hostile_report):
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page, requested = browser.new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(hostile_report.absolute().as_uri())
        assert [url for url in requested if not url.startswith("data:")] == [page.url]
        assert page.locator(".card h3").first.inner_text() == HOSTILE and page.title() != "ran"
        counts = {}
        for label in ("Right", "Wrong", "All"):
            page.get_by_label(label, exact=True).check()
            counts[label] = page.locator(".card:visible").count()
            assert label == "All" or set(page.locator(".card:visible .outcome").all_inner_texts()) == {label}
        assert counts["Right"] + counts["Wrong"] == counts["All"]
