"""Commands that answer questions about photos."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, TypeVar, Unpack, cast

import click

from ..settings import MATTNET_RUN, STA_RUN
from ..settings.common import ALIGNED_BACKBONE
from .options import examples, json_option, moved_detector_options, show

if TYPE_CHECKING:
    from ..photo import Predictor
    from ..photo.answer_file import Answers
    from ..photo.records import Photo

Command = TypeVar("Command", bound=Callable[..., object])
_PICTURES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
_QUESTION_FILES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_PATH = click.Path(path_type=Path)


class _Places(TypedDict):
    out: Path | None
    pictures: Path | None
    cache: str | None
    dataset: str | None


class _Options(_Places):
    """Those that `ground` and `relate` share."""

    run: str | None
    boxes: tuple[str, ...]
    detections: str | None
    detector: str | None
    weights: str | None
    device: str
    precision: str


def _options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_backbone_option = click.option(
    "--backbone",
    metavar="SOURCE",
    help=f"A SigLIP or CLIP model, on the hub or in a folder.  [default: {ALIGNED_BACKBONE}]",
)
_machine_options = _options(
    click.option(
        "--detections",
        metavar="SOURCE",
        help="The hub detector that finds the boxes.  [default: a run's R-CNN if it has heads, else DETR]",
    ),
    click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N."),
    click.option(
        "--precision",
        type=click.Choice(("auto", "fp32", "bf16")),
        default="auto",
        show_default=True,
        help="auto: 16 bits where they are fast.",
    ),
)


def _asking_options(run_help: str) -> Callable[[Command], Command]:
    return _options(
        click.option("--run", help=run_help),
        click.option(
            "--box",
            "boxes",
            multiple=True,
            metavar="X1,Y1,X2,Y2[,CATEGORY]",
            help="For one photo: a candidate, in pixels; may be repeated.  [default: a detector's]",
        ),
        click.option(
            "--out",
            type=click.Path(dir_okay=False, path_type=Path),
            help="For one photo, the picture; for many, the JSONL file.  [default: in answers/, or the run's folder]",
        ),
        click.option("--pictures", type=click.Path(file_okay=False, path_type=Path), help="For many: draw them here."),
        click.option("--cache", help="For a folder: where its features are kept.  [default: under caches/]"),
        click.option("--dataset", help="For a cache: comma-separated sets.  [default: all]"),
        _machine_options,
        moved_detector_options,
    )


def _is_many(source: str, options: _Options) -> bool:
    """Also refuses the flags that do not go with this kind of source."""
    path, out = Path(source).expanduser(), options["out"]
    if not source.startswith("s3://") and not path.exists():
        raise click.UsageError(f"{source} is missing. Give a photo, a folder of photos, a cache or a JSONL file.")
    if source.startswith("s3://") or path.is_dir() or path.suffix.lower() in _QUESTION_FILES:
        if options["boxes"]:
            raise click.UsageError('--box is for one photo. In a JSONL file, a line may have "boxes".')
        if out and out.suffix.lower() in _PICTURES:
            raise click.BadParameter("many answers go to a JSONL file. --pictures draws them.", param_hint="--out")
        return True
    if out and out.suffix.lower() not in _PICTURES:
        raise click.BadParameter("the picture is a .png, .jpg, .pdf or .svg file.", param_hint="--out")
    if out and out.exists() and out.samefile(path):
        raise click.BadParameter("that is the photo itself.", param_hint="--out")
    return False


def _predictor(run: str | None, options: _Options, backbone: str | None = None) -> "Predictor":
    from ..photo import Predictor

    return Predictor(
        run,
        options["detector"],
        options["weights"],
        backbone=backbone,
        detections=options["detections"],
        device=options["device"],
        precision=options["precision"],
    )


def _places(options: _Options) -> _Places:
    return cast(_Places, {name: value for name, value in options.items() if name in _Places.__annotations__})


def _open(predictor: "Predictor", source: str, options: _Options) -> "Photo":
    return predictor.photo(source, [box.split(",", 4) for box in options["boxes"]])


def _with_picture(
    photo: "Photo", line: Mapping[str, object], command: str, run: str | None, options: _Options
) -> dict[str, object]:
    from ..photo.answer_file import ANSWERS, drawing_folder
    from ..photo.pictures import draw_line

    folder = options["pictures"] or (Path(run) if run and os.access(run, os.W_OK) else ANSWERS)
    picture = options["out"] or drawing_folder(folder) / f"{Path(photo.path).stem}-{command}.png"
    draw_line(photo.pixels, line, picture)
    return {**line, **photo.origin, "picture": str(picture)}


def _report(answers: "Answers", as_json: bool) -> None:
    from roicache.runtime.errors import InputError

    failed = [line for line in answers if "error" in line]
    first = f" The first, {failed[0]['image']}: {str(failed[0]['error']).rstrip('.')}." if failed else ""
    if len(failed) == len(answers):
        raise InputError(f"None of the {len(answers):,} could be answered.{first}")
    done = len(answers) - len(failed)
    text = f"{done:,} answers are in {answers.path}." + f" {len(failed):,} more lines have an error." * bool(failed)
    show(as_json, {"answered": done, "failed": len(failed), "out": str(answers.path)}, lambda: text + first)


@click.command(
    epilog=examples(
        'ground photo.jpg "the man in red"',
        'ground photo.jpg "left dog" --box 10,40,200,300,dog --box 220,50,400,310,dog',
        'ground photos/ "the person on the left" --pictures pictures/',
    )
)
@click.argument("source")
@click.argument("text", required=False)
@_asking_options(f"A finished run, or `none`.  [default: {MATTNET_RUN} if there is one, else none]")
@_backbone_option
@json_option
def ground(source: str, text: str | None, backbone: str | None, as_json: bool, **options: Unpack[_Options]) -> None:
    """Find the object that a sentence means. Needs no trained run.

    SOURCE is a photo, a folder of photos, a cache, or a JSONL file with lines such as
    {"image": "a.jpg", "sentence": "the left dog"}. One photo's answer is printed as JSON.
    """
    from roicache.runtime.terminal import say

    from ..training.run import Run

    is_many, run = _is_many(source, options), options["run"]
    if text is None and not is_many:
        raise click.UsageError('Give the sentence too: roicache ground photo.jpg "the man in red".')
    if run is None and not backbone and Run(MATTNET_RUN).is_finished:
        say(f"Using the run {(run := MATTNET_RUN)}. --run none answers without it.")
    elif run is None or run.lower() == "none":
        run = None
        say("With no run, the answer comes from a text-aligned model and the sentence's spatial words.")
    else:
        Run(run).require_finished("expressions")
    predictor = _predictor(run, options, backbone)
    if is_many:
        return _report(predictor.ground_all(source, text, **_places(options)), as_json)
    from ..photo.records import as_line

    photo = _open(predictor, source, options)
    click.echo(json.dumps(_with_picture(photo, as_line(predictor.ground(photo, str(text))), "ground", run, options)))


@click.command(
    epilog=examples(
        "relate photo.jpg",
        "relate photo.jpg --box 10,40,200,300,person --box 0,200,400,400,horse",
        "relate photos/ --out triplets.jsonl",
    )
)
@click.argument("source")
@_asking_options(f"A finished run.  [default: {STA_RUN}]")
@click.option("--top", type=click.IntRange(1, 100), default=8, show_default=True, help="Triplets for each photo.")
@json_option
def relate(source: str, top: int, as_json: bool, **options: Unpack[_Options]) -> None:
    """Print and draw the relationships in photos.

    SOURCE is a photo, a folder of photos, a cache, or a JSONL file with lines such as {"image": "a.jpg"}.
    """
    from roicache.runtime.errors import InputError

    from ..training.run import Run

    is_many, run = _is_many(source, options), options["run"] or STA_RUN
    from ..photo.records import NO_RELATION_RUN, Triplet, phrase

    if not Run(run).is_finished:
        raise InputError(f"{run} holds no finished run. {NO_RELATION_RUN}")
    Run(run).require_finished("relationships")
    predictor = _predictor(run, options)
    if is_many:
        return _report(predictor.relate_all(source, top, **_places(options)), as_json)
    photo = _open(predictor, source, options)
    found = _with_picture(photo, {"triplets": predictor.relate(photo, top)}, "relate", run, options)
    lines = [
        f"{triplet['score']:.3f}  {phrase(triplet)}  {triplet['subject']['box']} {triplet['object']['box']}"
        for triplet in cast(list[Triplet], found["triplets"])
    ]
    show(as_json, found, lambda: "\n".join([*lines, f"Picture: {found['picture']}"]))


@click.command(
    epilog=examples(
        'search "a red umbrella" --data photos/',
        "search --like photo.jpg --box 10,40,200,300 --data photos/",
    )
)
@click.argument("text", required=False)
@click.option("--data", help="A folder of photos. The first search fills a cache with their regions.")
@click.option("--cache", help="The cache to search, or to keep the folder's regions in.  [default: under caches/]")
@click.option("--like", type=_PATH, help="Search by this example photo, in place of a sentence.")
@click.option("--box", metavar="X1,Y1,X2,Y2", help="The example's region.  [default: all of it]")
@click.option("--top", type=click.IntRange(1, 100_000), default=50, show_default=True, help="Regions to find.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The JSONL file. The page gets its name, with .html.  [default: in answers/]",
)
@_backbone_option
@_machine_options
@json_option
def search(
    text: str | None,
    data: str | None,
    cache: str | None,
    like: Path | None,
    box: str | None,
    top: int,
    out: Path | None,
    as_json: bool,
    **models: str,
) -> None:
    """Find the regions of all your photos that fit a sentence or an example. Needs no trained run."""
    if (text is None) == (like is None) or (box and not like):
        raise click.UsageError("Give a sentence, or else --like PHOTO with an optional --box.")
    if not (data or cache):
        raise click.UsageError("Say where to look: --data FOLDER for photos, or --cache for a cache.")
    if out and out.suffix.lower() not in (".jsonl", ".html"):
        raise click.BadParameter("its name ends in .jsonl.", param_hint="--out")
    from roicache.cache_schema.pixels import load_pixels
    from roicache.runtime.files import write_atomically

    from ..photo import RegionSearch
    from ..photo.answer_file import default_path
    from ..photo.extractor import checked_boxes
    from ..photo.records import require_words
    from ..photo.search_page import write_page

    corners = box.split(",", 4) if box else None
    if like:  # before the photos are extracted, which may take long
        checked_boxes([corners] if corners else [], load_pixels(like))
    else:
        require_words(str(text))
    regions = RegionSearch(data, cache, **models)
    hits = regions.like(like, corners, top) if like else regions.find(str(text), top)
    title = f"like {like.name} {box or ''}".strip() if like else str(text)
    lines = (out or default_path(data or str(cache), f"search {title}", ".jsonl")).with_suffix(".jsonl")
    write_atomically(lines, "".join(json.dumps(hit) + "\n" for hit in hits).encode())
    write_page(page := lines.with_suffix(".html"), title, hits)
    best = [f"{hit['score']:6.3f}  {hit['image']}  {hit['box']}  {hit['category'] or ''}".rstrip() for hit in hits[:10]]
    ending = f"The best {len(hits):,} of {len(regions.index.vectors):,} regions are in {lines}, and shown in {page}."
    show(as_json, {"hits": hits, "out": str(lines), "page": str(page)}, lambda: "\n".join([*best, ending]))


COMMANDS = [ground, relate, search]
