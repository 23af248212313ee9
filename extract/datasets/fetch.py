"""`fetch`: download a dataset's archives and unpack them into the layout that its reader expects."""

import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from roicache.runtime.errors import InputError
from roicache.runtime.files import locked
from roicache.runtime.terminal import format_bytes, progress, say

from ..download import DownloadError, download, require_space, was_begun
from .files import MissingDataError
from .refcoco import IMAGE_FOLDERS as COCO_FOLDERS
from .visual_genome import OBJECT_ALIASES, PREDICATE_ALIASES

DOWNLOADS = "downloads"
_UNFINISHED = ".unfinished"  # marks a dataset from the start of its fetch to the end
_HALF_FETCHED_SHARE = 0.25  # of the images; VG's smaller archive holds 0.4
_PHOTOS_OF = {"vg150": "vg", "vg-vtranse": "vg"}
_MAX_UNPACKED_BYTES = 100 * 10**9


@dataclass(frozen=True)
class Archive:
    name: str
    urls: tuple[str, ...]  # tried in order
    gives: str  # the file or folder that it holds, under the dataset's root
    size: float  # roughly, in bytes: the archive and its contents
    elsewhere: tuple[str, ...] = ()  # other places where users keep that content
    is_optional: bool = False  # the dataset can be used without it
    has_photos: bool = False

    def is_in(self, root: Path) -> bool:
        return any((root / place).exists() for place in (self.gives, *self.elsewhere))


def _refer(name: str, stamp: int) -> Archive:
    url = f"https://bvisionweb1.cs.unc.edu/licheng/referit/data/{name}.zip"
    return Archive(f"{name}.zip", (f"https://web.archive.org/web/{stamp}/{url}", url), name, 0.2e9)


_COCO = Archive(
    "train2014.zip",
    ("http://images.cocodataset.org/zips/train2014.zip",),
    "train2014",
    26e9,
    tuple(f for f in COCO_FOLDERS if f.endswith("2014")),
    has_photos=True,
)
_REFCOCO, _REFCOCOG = _refer("refcoco", 20220413011718), _refer("refcocog", 20220413012904)
_VG_IMAGES = "https://cs.stanford.edu/people/rak248/VG_100K_2/"
_VG_TEXT = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/"
# Small files first: a dead link should not be found after 13 GB.
SOURCES = {
    "refcoco": [_REFCOCO, _COCO],
    "refcoco-google": [_REFCOCO, _COCO],
    "refcoco+": [_refer("refcoco+", 20220413011656), _COCO],
    "refcocog": [_REFCOCOG, _COCO],
    "refcocog-google": [_REFCOCOG, _COCO],
    "vg": [
        Archive("image_data.json.zip", (_VG_TEXT + "image_data.json.zip",), "image_data.json", 0.02e9),
        Archive(
            "relationships_v1_2.json.zip", (_VG_TEXT + "relationships_v1_2.json.zip",), "relationships.json", 0.8e9
        ),
        *(
            Archive(name, (_VG_TEXT + name,), name, 1e5, tuple(others), is_optional=True)
            for name, *others in (OBJECT_ALIASES, PREDICATE_ALIASES)
        ),
        Archive("images.zip", (_VG_IMAGES + "images.zip",), "VG_100K", 18e9, ("images/VG_100K",), has_photos=True),
        Archive(
            "images2.zip",
            (_VG_IMAGES + "images2.zip",),
            "VG_100K_2",
            10e9,
            ("images/VG_100K_2", "images2/VG_100K_2"),
            has_photos=True,
        ),
    ],
    "vrd": [
        Archive(
            "json_dataset.zip",
            ("http://cs.stanford.edu/people/ranjaykrishna/vrd/json_dataset.zip",),
            "json_dataset",
            0.01e9,
        ),
        # Its public address is dead: it comes from a mirror or by hand.
        Archive("sg_dataset.zip", (), "sg_dataset", 4e9, ("sg_train_images",), is_optional=True, has_photos=True),
    ],
}


def fetch(dataset: str, root: Path, mirror: str | None = None) -> None:
    """What is already in place is left alone. `mirror` is an address that holds the archives by name, used instead."""
    if dataset not in SOURCES:
        raise InputError(f"There is no public download of {dataset}. These have one: {', '.join(SOURCES)}.")
    folder = root / DOWNLOADS
    wanted = [archive for archive in SOURCES[dataset] if not archive.is_in(root)]
    if not any(mirror or archive.urls or (folder / archive.name).exists() for archive in wanted):
        say(f"{root} already holds {dataset}.")
        return
    with locked(root):
        folder.mkdir(exist_ok=True)
        # A mirror may hold a subset, and an archive got by hand is here already: their real sizes are checked later.
        if needed := sum(a.size for a in wanted if a.urls and not mirror and not was_begun(folder / a.name)):
            say(f"{dataset} needs about {format_bytes(needed)} in {root}, archives included.")
            require_space(root, needed, f"Fetching {dataset}")
        (folder / f"{dataset}{_UNFINISHED}").touch()
        for archive in wanted:
            urls = [f"{mirror.rstrip('/')}/{archive.name}"] if mirror else list(archive.urls)
            _fetch_archive(archive, urls, folder / archive.name, root / archive.gives)
        (folder / f"{dataset}{_UNFINISHED}").unlink()
    say(f"{dataset} is ready in {root}.")


def require_fetched(dataset: str, root: Path, share_missing: float) -> None:
    """Images that are missing because a download stopped are not failed images."""
    source = _PHOTOS_OF.get(dataset, dataset)
    archives = [archive for archive in SOURCES.get(source, ()) if archive.has_photos]
    if not (lacking := [archive for archive in archives if not archive.is_in(root)]):
        return
    folder = root / DOWNLOADS
    was_stopped = (folder / f"{source}{_UNFINISHED}").exists() or any(
        was_begun(folder / archive.name) for archive in lacking
    )
    if was_stopped or (len(lacking) < len(archives) and share_missing > _HALF_FETCHED_SHARE):
        raise MissingDataError(
            f"{root} holds only a part of {dataset}: {lacking[0].name} has not been downloaded and unpacked."
        )


def _fetch_archive(archive: Archive, urls: list[str], path: Path, target: Path) -> None:
    was_given = path.exists()
    failures = _download_any(urls, path)
    if not path.exists():
        advice = f"Get {path.name} by hand, save it as {path}, and run this again."
        if was_begun(path):
            advice = f"Run this again: it goes on where it stopped. Or get {path.name} by hand and save it as {path}."
        elif archive.is_optional:
            use = "`extract --taps none` needs no photos. " * archive.has_photos
            say(f"Going on without {path.name}: {failures or 'it has no public address'}. {use}To add it: {advice}")
            return
        raise InputError(f"{failures}. {advice}")
    if path.suffix != ".zip":
        path.replace(target)
        return
    unpack(path, target)
    if not was_given:
        path.unlink()


def _download_any(urls: list[str], path: Path) -> str:
    """Returns why the addresses failed."""
    failures = []
    for url in urls:
        if path.exists():
            break
        try:
            download(url, path)
        except DownloadError as error:
            failures.append(str(error))
            continue
        is_right = zipfile.is_zipfile(path) if path.suffix == ".zip" else b"<" not in path.read_bytes().lstrip()[:1]
        if not is_right:  # dead links often answer with a web page
            path.unlink()
            failures.append(f"{url} gave something that is not {path.name}")
    return "; ".join(failures)


def unpack(archive: Path, target: Path) -> None:
    """`target` appears only when whole. Members are written as plain files, and only under it."""
    staging = archive.with_name(f"{archive.name}.unpacking")
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = [member for member in zipped.infolist() if not member.filename.startswith("__MACOSX/")]
            for member in members:
                name = PurePosixPath(member.filename.replace("\\", "/"))
                if name.is_absolute() or ".." in name.parts:
                    raise InputError(f"{archive} was not unpacked: its entry {member.filename!r} points outside it.")
            size = sum(member.file_size for member in members)
            if size > _MAX_UNPACKED_BYTES:
                raise InputError(f"{archive} would unpack to {format_bytes(size)}; the limit is 100 GB.")
            shutil.rmtree(staging, ignore_errors=True)
            require_space(archive.parent, size, f"Unpacking {archive.name}")
            with progress(f"Unpacking {archive.name}", len(members), "files") as advance:
                for member in members:
                    zipped.extract(member, staging)
                    advance(1)
        # An archive holds the folder that we want, or that folder's files, or one file under some name.
        entries = list(staging.iterdir()) if staging.exists() else []
        if not entries:
            raise InputError(f"{archive} is empty. Delete it and run this again.")
        is_whole = len(entries) == 1 and entries[0].is_dir() != bool(target.suffix)
        next((e for e in entries if e.name == target.name), entries[0] if is_whole else staging).rename(target)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{archive} is damaged ({error}). Delete it and run this again.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
