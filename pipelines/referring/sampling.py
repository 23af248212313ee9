"""What a training step of MAttNet compares. Negatives come from the training images only."""

import numpy as np

from ..settings import MAttNetSettings
from ..training.bank import FeatureBank
from . import text
from .mattnet_batches import MIRRORED, UNNAMED, Asked, MAttNetBatch, MAttNetLoader, choices
from .questions import Questions, expand

_SENTENCES_PER_OBJECT = 3
_SAME_CATEGORY_SHARE = 0.3
_MAX_CHOICES = 48  # a softmax over a crowd is cut to this many candidates, to bound a batch
_CATEGORY_DROPOUT = 0.15  # so that the model also works on boxes of unknown category


class Described:
    """The O candidates that sentences mean, in the candidates' order."""

    def __init__(self, questions: Questions) -> None:
        target = questions.start[questions.scene] + questions.target
        self.sentences = np.argsort(target, kind="stable")  # rows of the questions, object by object
        self.candidate, self.first, self.count = np.unique(target[self.sentences], True, return_counts=True)
        self.start = questions.candidates.scene[self.candidate].searchsorted(np.arange(len(questions.size) + 1))

    def attribute_words(self, questions: Questions, category_words: set[str]) -> list[set[str]]:
        mined = {sentence: text.attribute_words(sentence, category_words) for sentence in set(questions.text)}
        each = [mined[sentence] for sentence in questions.text[self.sentences]]
        return [set().union(*each[first : first + count]) for first, count in zip(self.first, self.count)]


class Sampler:
    """Draws a step's pairs for some scenes. `attributes` are the described objects' [O, A] labels."""

    def __init__(
        self, loader: MAttNetLoader, described: Described, attributes: np.ndarray, settings: MAttNetSettings
    ) -> None:
        self.loader, self.described, self.attributes, self.settings = loader, described, attributes, settings
        self.questions = questions = loader.questions
        mirrored = loader.table.numbers([*map(text.mirrored, questions.text)]) if settings.mirror else loader.sentence
        self._sentence = np.stack([loader.sentence, mirrored])
        self._object = np.full(len(questions.candidates), -1)
        self._object[described.candidate] = np.arange(len(described.candidate))
        if not settings.softmax:
            self._regions = _Negatives(questions, np.arange(len(questions.candidates)))
            self._objects = _Negatives(questions, described.candidate)

    def draw(self, scenes: np.ndarray, bank: FeatureBank, random: np.random.Generator) -> MAttNetBatch:
        chances = random.random((2, len(scenes)))
        view = MIRRORED * (chances[0] < 0.5 * self.settings.mirror)
        view += UNNAMED * (chances[1] < _CATEGORY_DROPOUT * self.settings.category_input)
        described = self.described
        slot, objects = expand(described.start[scenes], described.start[scenes + 1] - described.start[scenes])
        count, first = described.count[objects], np.cumsum(described.count[objects]) - described.count[objects]
        owner, places = expand(described.first[objects], count)
        shuffled = described.sentences[places[np.lexsort((random.random(len(owner)), owner))]]
        # The hinges repeat sentences to have three for each object.
        taken = count.clip(max=_SENTENCES_PER_OBJECT) if self.settings.softmax else 0 * count + _SENTENCES_PER_OBJECT
        owner, turn = expand(0 * taken, taken)
        slot, target = slot[owner], described.candidate[objects[owner]]
        sentence = self._sentence[view[slot] & MIRRORED, shuffled[first[owner] + turn % count[owner]]]
        if self.settings.softmax:
            asked, choices_SK, target_S = self._all_choices(scenes, view, slot, target, sentence, random)
            return self.loader.assemble(asked, bank, choices_SK, target_S, self._labels(asked, scenes))
        asked = self._triples(Asked(target, view[slot], sentence), random)
        triples_S3 = np.arange(len(asked.candidate)).reshape(3, -1).T
        return self.loader.assemble(asked, bank, triples_S3, np.zeros_like(target), self._labels(asked, scenes))

    def _all_choices(
        self,
        scenes: np.ndarray,
        view: np.ndarray,
        slot: np.ndarray,
        target: np.ndarray,
        sentence: np.ndarray,
        random: np.random.Generator,
    ) -> tuple[Asked, np.ndarray, np.ndarray]:
        """Each sentence with its scene's candidates: all that are described, and of a crowd some of the others."""
        start, size = self.questions.start[scenes], self.questions.start[scenes + 1] - self.questions.start[scenes]
        owner, candidate = expand(start, size)
        candidate = candidate[np.lexsort((random.random(len(owner)), self._object[candidate] < 0, owner))]
        kept = size.clip(
            max=np.maximum(_MAX_CHOICES, self.described.start[scenes + 1] - self.described.start[scenes] + 1)
        )
        asker, places = expand((np.cumsum(size) - size)[slot], kept[slot])
        choices_SK = choices(kept[slot])
        target_S = np.flatnonzero(candidate[places] == target[asker]) - choices_SK[:, 0]
        return Asked(candidate[places], view[slot][asker], sentence[asker]), choices_SK, target_S

    def _triples(self, right: Asked, random: np.random.Generator) -> Asked:
        """The three blocks that `hinge_loss` expects. What comes from another image is not augmented."""
        scene = self.questions.candidates.scene
        region, other = self._regions.draw(right.candidate, random), self._objects.draw(right.candidate, random)
        region_view, other_view = (right.view * (scene[rows] == scene[right.candidate]) for rows in (region, other))
        objects = self._object[other]
        row = self.described.sentences[self.described.first[objects] + random.integers(self.described.count[objects])]
        wrong_region = Asked(region, region_view, right.sentence)
        wrong_sentence = right._replace(sentence=self._sentence[other_view & MIRRORED, row])
        return Asked(*map(np.concatenate, zip(right, wrong_region, wrong_sentence)))

    def _labels(self, asked: Asked, scenes: np.ndarray) -> np.ndarray:
        """[P, A]; none for a candidate that is not described, or not of this step's images."""
        objects = self._object[asked.candidate]
        is_labelled = (objects >= 0) & np.isin(self.questions.candidates.scene[asked.candidate], scenes)
        return self.attributes[objects] & is_labelled[:, None]


class _Negatives:
    """Draws among some candidates. Sorted by scene and category, each choice is a range with a gap."""

    def __init__(self, questions: Questions, members: np.ndarray) -> None:
        self._scene, kind = questions.candidates.scene, questions.candidates.kind
        self._group = self._scene * (kind.max() + 1) + kind
        self._members = members[np.argsort(self._group[members], kind="stable")]
        self._groups = self._group[self._members]
        self._start = self._scene[self._members].searchsorted(np.arange(len(questions.size) + 1))
        self._place = np.zeros(len(kind), int)
        self._place[self._members] = np.arange(len(members))

    def draw(self, target: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Another object: of the target's category with probability 0.3, else of another, else from another image."""
        scene, place, scenes = self._scene[target], self._place[target], len(self._start) - 1
        first, end = (self._groups.searchsorted(self._group[target], side) for side in ("left", "right"))
        low, high = self._start[scene], self._start[scene + 1]
        elsewhere = (scene + 1 + random.integers(max(scenes - 1, 1), size=len(target))) % scenes
        is_alike = (end - first > 1) & (random.random(len(target)) < _SAME_CATEGORY_SHARE)
        low, high, gap, width = np.select(
            [is_alike, high - low > end - first],
            [np.stack([first, end, place, 0 * place + 1]), np.stack([low, high, first, end - first])],
            np.stack([self._start[elsewhere], self._start[elsewhere + 1], place, 0 * place]),
        )
        drawn = random.integers(low, high - width)
        return self._members[drawn + width * (drawn >= gap)]
