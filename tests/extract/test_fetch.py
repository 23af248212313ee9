import errno
import fcntl
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import QuietHandler, flags, serve

from roicache.cache_schema import InputError, RoicacheError
from roicache.extract import download
from roicache.extract.datasets import fetch, read_dataset
from roicache.extract.datasets.scanning import Scanner


@pytest.fixture
def archives(scenes, tmp_path):
    shutil.copytree(scenes / "images", tmp_path / "source/train2014")
    shutil.make_archive(tmp_path / "served/train2014", "zip", tmp_path / "source", "train2014")
    shutil.make_archive(tmp_path / "served/refcoco", "zip", scenes, "refcoco")
    return tmp_path / "served"


def sources(monkeypatch, *urls):
    monkeypatch.setitem(fetch.SOURCES, "refcoco", [fetch.Archive("refcoco.zip", urls, "refcoco", 1000)])


def test_a_fetched_dataset_is_read_as_it_lies(cli, archives):
    with serve(archives) as url:
        assert cli("fetch", "--mirror", url).code == 0
        assert "already holds" in cli("fetch", "--mirror", url).err
    dataset = read_dataset("refcoco", "data/refcoco")
    assert len(dataset.images) == 40 and not any(dataset.images.error)


def test_extract_offers_to_fetch_on_a_terminal(cli, archives, tiny, monkeypatch):
    import click

    from roicache.pipelines.cli import extracting

    terminal, asked = SimpleNamespace(isatty=lambda: True), []
    monkeypatch.setattr(extracting, "sys", SimpleNamespace(stdin=terminal, stderr=terminal))
    monkeypatch.setattr(click, "confirm", lambda question, **options: asked.append(question))
    with serve(archives) as url:
        served = [fetch.Archive(f"{name}.zip", (f"{url}/{name}.zip",), name, 1000) for name in ("refcoco", "train2014")]
        monkeypatch.setitem(fetch.SOURCES, "refcoco", served)
        assert "of 2 images" in cli("extract", *flags(**tiny, limit=2)).out
    assert asked == ["Download refcoco now?"]


def test_dead_links_fall_to_the_next_and_then_to_a_file_got_by_hand(archives, monkeypatch):
    (archives / "parked.zip").write_text("<html>This domain is for sale")
    with serve(archives) as url:
        sources(monkeypatch, f"{url}/gone.zip", f"{url}/parked.zip", f"{url}/refcoco.zip")
        fetch.fetch("refcoco", Path("a"))
        sources(monkeypatch, f"{url}/gone.zip")
        with pytest.raises(
            InputError, match=r"HTTP 404.*Get refcoco\.zip by hand, save it as b/downloads/refcoco\.zip"
        ):
            fetch.fetch("refcoco", Path("b"))
    shutil.copy(archives / "refcoco.zip", "b/downloads")
    fetch.fetch("refcoco", Path("b"))
    assert Path("a/refcoco/instances.json").read_bytes() == Path("b/refcoco/instances.json").read_bytes()
    assert Path("b/downloads/refcoco.zip").exists()


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=(waited := []).append))
    return waited


def flaky(content, answers):
    """A handler that gives the next of `answers`: a status, or how many bytes to send before it hangs up."""

    class Flaky(QuietHandler):
        def do_GET(self):
            answer, start = next(answers), int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.send_response(int(answer) if isinstance(answer, str) else 206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.send_header("Retry-After", "7" if answer == "429" else "")
            self.end_headers()
            self.wfile.write(b"" if isinstance(answer, str) else content[start : start + answer])

    return Flaky


def test_a_download_outlasts_a_busy_server_and_any_number_of_drops(tmp_path, waits):
    content = bytes(range(256)) * 100
    with serve(tmp_path, flaky(content, iter(["503", "429", "500", *[2000] * 13]))) as url:
        download.download(url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == content
    assert waits == [0.25, 7, 4] + [0.25] * 12


def test_a_download_gives_up_when_no_bytes_come_and_goes_on_later(tmp_path, waits):
    content = bytes(range(256)) * 100
    with serve(tmp_path, flaky(content, iter([20_000, *[1] * 5, "404", 6000]))) as url:
        for reason in ("ProtocolError", "HTTP 404"):
            with pytest.raises(download.DownloadError, match=reason):
                download.download(url, tmp_path / "file")
            assert not (tmp_path / "file").exists() and waits == [0.25, 1, 4, 15, 60]
        download.download(url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == content


def test_a_download_needs_no_flock(archives, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with serve(archives) as url:
        fetch.fetch("refcoco", tmp_path / "data", url)
    assert not any(read_dataset("refcoco", tmp_path / "data").images.error)


def test_a_half_fetched_dataset_is_refused_and_then_finished(cli, scenes, tiny, tmp_path):
    def pack(name, files):
        with zipfile.ZipFile(served / name, "w") as archive:
            for file in files:
                archive.write(file, file.name)

    (served := tmp_path / "served").mkdir()
    photos = sorted((scenes / "images").iterdir())
    pack("relationships_v1_2.json.zip", [scenes / "relationships.json"])
    (tmp_path / "image_data.json").write_text("[]")
    pack("image_data.json.zip", [tmp_path / "image_data.json"])
    pack("images.zip", photos[2:])
    (served / "object_alias.txt").write_text("circle,disc")
    with serve(served) as url:
        assert "images2.zip" in cli("fetch", "--dataset", "vg", "--mirror", url).err
        refused = cli("extract", *flags(**tiny, dataset="vg"))
        assert refused.code == 1 and "images2.zip has not been downloaded" in refused.err
        pack("images2.zip", photos[:2])
        assert cli("fetch", "--dataset", "vg", "--mirror", url).code == 0
    assert not any(Scanner().scan(read_dataset("vg", "data/vg")).images.error)
    assert Path("data/vg/object_alias.txt").read_text() == "circle,disc"


def test_vrd_comes_without_its_photos(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "json_dataset.zip", "w") as archive:
        archive.writestr("objects.json", "[]")
        archive.writestr("predicates.json", "[]")
    with serve(tmp_path) as url:
        result = cli("fetch", "--dataset", "vrd", "--mirror", url)
    assert result.code == 0 and "--taps none" in result.err and Path("data/vrd/json_dataset/objects.json").exists()
    assert not fetch.SOURCES["vrd"][1].urls


def test_space_is_checked_first(tmp_path, monkeypatch):
    with serve(tmp_path) as url, pytest.raises(RoicacheError, match="free"):
        monkeypatch.setitem(fetch.SOURCES, "vrd", [fetch.Archive("a.zip", (url,), "a", 1e18)])
        fetch.fetch("vrd", tmp_path)


@pytest.mark.parametrize("entry", ["../escaped", "a/../../escaped", "{root}/escaped"])
def test_an_archive_cannot_write_outside(tmp_path, entry):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(entry.format(root=tmp_path), "x")
    with pytest.raises(InputError, match="points outside"):
        fetch.unpack(tmp_path / "bad.zip", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.zip"]


def test_loose_and_renamed_members_land_where_the_reader_looks(tmp_path):
    for target, members, expected in (
        ("json_dataset", ["a.json", "b.json"], "json_dataset/a.json"),
        ("r.json", ["r_v1_2.json"], "r.json"),
    ):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            for member in members:
                archive.writestr(member, "{}")
        fetch.unpack(tmp_path / "a.zip", tmp_path / target)
        assert (tmp_path / expected).read_text() == "{}"
