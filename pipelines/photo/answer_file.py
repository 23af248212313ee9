"""Answering many questions into a JSON Lines file. A stopped command goes on where it was."""

import contextlib
import hashlib
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from roicache.cache_schema.pixels import UnreadableImageError
from roicache.extract.datasets.files import ANSWERS_MARK
from roicache.runtime.files import DRAFT_SUFFIX, locked, replacing
from roicache.runtime.terminal import progress

from .questions import Question
from .records import PathLike, Photo, PhotoError

ANSWERS = Path("answers")
Line = Mapping[str, object]
Answer = Callable[[Photo, list[str]], list[Line]]


class Answers(list[Line]):
    """The lines of the file at `path`. That of a photo that could not be answered has an `error`."""

    path: Path


def default_path(source: PathLike, question: str, suffix: str) -> Path:
    """Such as answers/photos-the-man-in-red.jsonl."""
    name = "-".join(re.findall(r"[^\W_]+", f"{Path(source).absolute().stem[:20]} {question}".lower()))
    return ANSWERS / (name.encode()[:120].decode(errors="ignore") + suffix)


def drawing_folder(folder: Path) -> Path:
    """One that is made here is marked, so that a search of the folder above does not take drawings for photos."""
    if not folder.exists() or folder == ANSWERS:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ANSWERS_MARK).touch()
    return folder


def answer_all(
    questions: Sequence[Question], answer: Answer, path: Path, pictures: Path | None, job: object
) -> Answers:
    """Lines come in the questions' order. `job` has whatever else decides them: another job's draft is dropped."""
    first = {question.content: row for row, question in reversed(list(enumerate(questions)))}
    order = sorted(range(len(questions)), key=lambda row: first[questions[row].content])  # each photo is opened once
    asked = (job, pictures, [(question.content, question.sentence, question.id) for question in questions])
    folder = path.with_name(f".{path.name}{DRAFT_SUFFIX}")
    draft = folder / f"{hashlib.sha256(ascii(asked).encode()).hexdigest()[:16]}.jsonl"
    with locked(folder):
        for other in set(folder.glob("*.jsonl")) - {draft}:
            other.unlink()
        lines = _whole_lines(draft)
        with draft.open("ab", buffering=0) as file, progress("Answering", len(order), "answers", len(lines)) as advance:
            file.truncate(sum(map(len, lines)))
            for _, rows in itertools.groupby(order[len(lines) :], lambda row: questions[row].content):
                for line in _lines({row: questions[row] for row in rows}, answer, pictures):
                    lines.append(json.dumps(line).encode() + b"\n")
                    file.write(lines[-1])
                    advance(1)
        lines = [line for _, line in sorted(zip(order, lines, strict=True))]
        with replacing(path) as finished, finished.open("wb") as file:
            file.writelines(lines)
        shutil.rmtree(folder, ignore_errors=True)
    answers = Answers(map(json.loads, lines))
    answers.path = path
    return answers


def _lines(questions: Mapping[int, Question], answer: Answer, pictures: Path | None) -> Iterator[Line]:
    """For the questions about one photo, by their rows."""
    photo: Photo | None
    try:
        photo = next(iter(questions.values())).open()
        found = answer(photo, [question.sentence or "" for question in questions.values()])
    except (PhotoError, UnreadableImageError) as error:
        photo, found = None, [{"error": str(error)}] * len(questions)
    for (row, question), answered in zip(questions.items(), found):
        given = {"image": question.image, "id": question.id, "sentence": question.sentence}
        line = {name: value for name, value in given.items() if value is not None} | dict(answered)
        if photo:
            line |= photo.origin
        if photo and pictures:
            from .pictures import draw_line

            with contextlib.suppress(UnreadableImageError):  # a cache outlives its photos
                picture = drawing_folder(pictures) / f"{row + 1:06}-{Path(question.image).stem[:50]}.jpg"
                draw_line(photo.pixels, line, picture)
                line["picture"] = str(picture)
        yield line


def _whole_lines(draft: Path) -> list[bytes]:
    """A kill may have torn the last line, and a power cut may have left zeros."""
    data = draft.read_bytes().partition(b"\0")[0] if draft.exists() else b""
    return data[: data.rfind(b"\n") + 1].splitlines(keepends=True)
