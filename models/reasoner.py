"""The `best` grounder: candidates attend to the words and to each other, over several rounds.

Each round reads three phrases from the sentence (what, where, and how it relates) and scores every candidate: by its
looks, by its place among the candidates that look right, and by how it lies to the last round's winners. So the rounds
follow a chain of relations inwards, and the last one answers. Untrained, it gives the scores that it is started from.

Suffixes name the dimensions: S sentences, L of them with pixels, T tokens, W tokens of all sentences, N candidates,
M of them as context, Q rounds, K categories, C channels, D the width, H the pairs' width, A the six orders of ranking.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import rows, zeroed
from .recurrent import LSTM
from .text_encoder import frozen_bert

_ORDERS, _RANKS = 6, 5  # from each side, and by size both ways; first to fourth, or later
_OWN, _PAIR, _PEERS = 13, 16, _ORDERS * _RANKS + 7
_PAIR_WIDTH, _LOOKS_WIDTH = 32, 64
_FAR = -1e4  # for padding: a row of -inf would give NaN
_NAME_GAIN, _SEGMENT_BIAS, _DROPOUT, _SHRINKAGE = 8.0, 3.0, 0.15, 0.012


@dataclass(frozen=True, kw_only=True)
class ReasonerConfig:
    text_encoder: dict[str, object]
    word_channels: int
    channels: int  # of all taps together; 0 without pixels
    categories: int
    predicates: int = 0  # of a relations run whose scores are an input
    width: int = 128
    rounds: int = 3


class Scenes(NamedTuple):
    words_WC: Tensor
    word_ST: Tensor  # rows of the words; any at padding
    segment_ST: Tensor  # how many links, such as "left of", the sentence has had up to this word
    lengths_S: Tensor
    boxes_SN4: Tensor  # as shares of the image's sides
    mask_SN: Tensor
    context_SM: Tensor  # columns of the largest candidates, the largest first
    looks_LNC: Tensor  # the taps' vectors, each of unit length
    seen_L: Tensor  # which sentences these belong to
    has_looks_S: Tensor
    labels_SN: Tensor  # counted from 1; where 0, the category is guessed from the looks
    similarity_SN: Tensor  # the untrained scores: of crop and sentence,
    prior_SN2: Tensor  # and of the box's place and size
    predicates_SNMK: Tensor  # for the first few of the context


class Reasoning(NamedTuple):
    terms_SN5: Tensor  # they add up to the scores: similarity, prior, looks, place, relation
    words_SQT: Tensor  # where each round read what to look for
    anchors_SNM: Tensor  # log shares: what the last round related each candidate to
    category_logits_LNK: Tensor  # guessed from the looks
    named_logits_SK: Tensor  # the category that the sentence asks for
    evidence_S3: Tensor  # that anything fits
    no_match_S: Tensor

    @property
    def scores_SN(self) -> Tensor:
        return self.terms_SN5.sum(dim=2)


def _mlp(inputs: int, hidden: int, outputs: int, silent: bool = False) -> nn.Sequential:
    last = nn.Linear(hidden, outputs)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), zeroed(last) if silent else last)


def _of_context(values_SNC: Tensor, context_SM: Tensor) -> Tensor:
    return values_SNC.gather(1, context_SM[..., None].expand(-1, -1, values_SNC.shape[2]))


class Phrases(nn.Module):
    """Two one-way LSTMs read the sentence, so that no padding reaches a word and nothing has to be packed."""

    def __init__(self, config: ReasonerConfig) -> None:
        super().__init__()
        width = config.width
        self.project = nn.Sequential(nn.Linear(config.word_channels, width), nn.LayerNorm(width), nn.Dropout(0.15))
        self.onward, self.backward = (LSTM(width, width // 2) for _ in range(2))
        self.attend, self.context = nn.Linear(2 * (width // 2), 3 * config.rounds), nn.Linear(2 * (width // 2), width)
        # At first, an earlier round reads its object in a later segment, and each round its relation in the next.
        depth_Q1, segment = torch.arange(config.rounds - 1, -1, -1)[:, None], torch.arange(config.rounds + 1)
        own = (segment == depth_Q1) & (depth_Q1 > 0)
        biases = [own, own, segment == depth_Q1 + 1]
        self.segment_bias = nn.Parameter(_SEGMENT_BIAS * torch.cat(biases).T)

    def forward(self, words_WC: Tensor, scenes: Scenes) -> tuple[Tensor, Tensor]:
        """Phrases [S, 3, Q, D] and their attention [S, 3, Q, T]."""
        words_STD, lengths_S1 = rows(self.project(words_WC), scenes.word_ST), scenes.lengths_S[:, None]
        position_T = torch.arange(words_STD.shape[1], device=words_STD.device)
        reverse_ST = (lengths_S1 - 1 - position_T).clamp_min(0)
        from_end_STD = _of_context(self.backward(_of_context(words_STD, reverse_ST)), reverse_ST)
        states_STD = torch.cat([self.onward(words_STD), from_end_STD], dim=2)
        bias = rows(self.segment_bias, scenes.segment_ST.clamp_max(len(self.segment_bias) - 1))
        attention = (3 * self.attend(states_STD) + bias).masked_fill((position_T >= lengths_S1)[..., None], _FAR)
        attention = attention.softmax(dim=1).mT
        phrases = functional.dropout(attention @ (words_STD + self.context(states_STD)), _DROPOUT, self.training)
        return phrases.unflatten(1, (3, -1)), attention.unflatten(1, (3, -1))


class Layout:
    """Where the boxes lie, alone and to the context."""

    def __init__(self, scenes: Scenes) -> None:
        box, context_SM = scenes.boxes_SN4, scenes.context_SM
        centre, size = (box[..., :2] + box[..., 2:]) / 2, (box[..., 2:] - box[..., :2]).clamp_min(1e-3)
        area = size.prod(dim=2, keepdim=True)
        shape = torch.cat([box, centre, size, area.log() / 2], dim=2)
        edges = torch.cat([box[..., :2] < 0.02, box[..., 2:] > 0.98], dim=2)
        self.own_SNC = torch.cat([4 * shape[..., :8] - 2, shape[..., 8:] + 1.5, edges], dim=2)
        ours, theirs = shape[:, :, None], _of_context(shape, context_SM)[:, None]
        gap = ours - theirs
        self.is_real_SM = scenes.mask_SN.gather(1, context_SM)
        self.is_self_SNM = context_SM[:, None] == torch.arange(box.shape[1], device=box.device)[:, None]
        self.is_other_SNM = self.is_real_SM[:, None] & ~self.is_self_SNM
        self.gaps_SNM3 = torch.cat([gap[..., 4:6], gap[..., 8:]], dim=3)
        self.ahead_SNMA = (torch.cat([self.gaps_SNM3, -self.gaps_SNM3], dim=3) > 0).float()
        span = torch.minimum(ours[..., 2:4], theirs[..., 2:4]) - torch.maximum(ours[..., :2], theirs[..., :2])
        shared = span.clamp_min(0).prod(dim=3, keepdim=True)
        distance = gap[..., 4:6].norm(dim=3, keepdim=True)
        nearest = distance.masked_fill(~self.is_other_SNM[..., None], 2).amin(dim=2, keepdim=True)
        self.pair_SNMC = torch.cat(
            [
                4 * gap[..., :4],
                gap[..., 8:],
                (gap[..., 4:6] / (ours[..., 6:8] + theirs[..., 6:8]) * 4).asinh(),
                (8 * span).tanh(),
                2 * shared / area[:, :, None],
                2 * shared / (2 * theirs[..., 8:]).exp(),
                4 * distance,
                (8 * (nearest - distance)).clamp_max(0).exp(),
                gap[..., 4:6] / (distance + 1e-3),
                self.is_self_SNM[..., None],
            ],
            dim=3,
        )

    def among(self, peers_SNQM: Tensor) -> tuple[Tensor, Tensor]:
        """For Q ways of weighing the other boxes as peers: [S, N, Q, A, ranks], and all [S, N, Q, C] features."""
        peers_SNQM = peers_SNQM * self.is_other_SNM[:, :, None]
        ahead_SNQA, count = peers_SNQM @ self.ahead_SNMA, peers_SNQM.sum(dim=3, keepdim=True)
        ranks = (
            1 - (ahead_SNQA.clamp_max(_RANKS - 1)[..., None] - torch.arange(_RANKS, device=count.device)).abs()
        ).relu()
        place = (ahead_SNQA[..., :3] - ahead_SNQA[..., 3:]) / (count + 0.5)
        offset = (4 * peers_SNQM @ self.gaps_SNM3 / (count + 0.5)).asinh()
        return ranks, torch.cat([ranks.flatten(3), place, offset, 1 / (count + 1)], dim=3)


class Reasoner(nn.Module):
    names_KC: Tensor  # each category's name, by the text encoder
    looks_mean_C: Tensor
    calibration_4: Tensor

    def __init__(self, config: ReasonerConfig) -> None:
        super().__init__()
        self.config, width, kinds = config, config.width, config.categories
        self.encoder, self.phrases = frozen_bert(config.text_encoder), Phrases(config)
        self.register_buffer("names_KC", torch.zeros(kinds, config.word_channels))
        self.register_buffer("looks_mean_C", torch.zeros(config.channels))
        self.register_buffer("calibration_4", torch.tensor([0.0, 0, 0, -2]))
        self.classify = zeroed(nn.Linear(config.channels, kinds)) if config.channels else None
        self.see = nn.Linear(config.channels, _LOOKS_WIDTH, bias=False) if config.channels else None
        self.kinds = nn.Parameter(torch.randn(kinds, _LOOKS_WIDTH) * 0.3)
        self.from_names = nn.Linear(config.word_channels, _LOOKS_WIDTH)
        self.named = zeroed(nn.Linear(width, kinds))
        self.static = nn.Linear(_OWN + 2 * _PEERS + _LOOKS_WIDTH, width)
        self.among_matches = nn.Linear(_PEERS, width, bias=False)
        self.places = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.pairs = nn.Sequential(_mlp(_PAIR + 1, _PAIR_WIDTH, _PAIR_WIDTH), nn.ReLU())
        self.from_predicates = nn.Linear(config.predicates, _PAIR_WIDTH, bias=False) if config.predicates else None
        self.what = _mlp(width, width, _LOOKS_WIDTH, silent=True)
        self.where = _mlp(width, 2 * width, width + _ORDERS + _RANKS, silent=True)
        self.how = _mlp(width, width, _PAIR_WIDTH, silent=True)
        # Earlier rounds find a named category from the start; the last must begin at the untrained scores.
        self.name_gain_Q = nn.Parameter(torch.tensor([1.0] * (config.rounds - 1) + [0.0]))
        self.trust = zeroed(nn.Linear(width + 1, 4))

    @torch.no_grad()
    def learn_looks(self, looks_RC: Tensor, labels_R: Tensor) -> None:
        """Start the guessing of categories as a linear discriminant: a short training would not get that far."""
        assert self.classify
        self.looks_mean_C[:] = looks_RC.mean(dim=0)
        looks_RC, member_RK = (
            10 * (looks_RC - self.looks_mean_C),
            functional.one_hot(labels_R - 1, self.config.categories).float(),
        )
        count_K = member_RK.sum(dim=0) + 1
        means_KC = member_RK.T @ looks_RC / count_K[:, None]
        spread_CC = (looks_RC - member_RK @ means_KC).T.cov(correction=0).view(self.config.channels, -1)
        # Shrunk far towards a sphere, or the guesses on training boxes would be much surer than on new ones.
        spread_CC.diagonal().add_(_SHRINKAGE * looks_RC.square().sum(dim=1).mean() + 1e-6)
        self.classify.weight[:] = torch.linalg.solve(spread_CC, means_KC.T).T
        self.classify.bias[:] = count_K.log() - (self.classify.weight * means_KC).sum(dim=1) / 2

    def forward(self, scenes: Scenes) -> Reasoning:
        with torch.autocast(scenes.boxes_SN4.device.type, enabled=False):  # too small to gain, and it counts
            return self._reason(scenes, scenes.words_WC.float())

    def _reason(self, scenes: Scenes, words_WC: Tensor) -> Reasoning:
        phrases, attention = self.phrases(words_WC, scenes)
        (what_SQD, where_SQD, how_SQD), layout = phrases.unbind(dim=1), Layout(scenes)
        kind_SNK, logits_LNK, seen_SNC = self._recognise(scenes)
        names_SQK = (
            _NAME_GAIN * attention[:, 0] @ rows(functional.normalize(words_WC) @ self.names_KC.T, scenes.word_ST)
        )
        trust_S4 = self.trust(
            torch.cat([0.1 * phrases[:, :, -1].mean(dim=1), scenes.has_looks_S[:, None]], dim=1)
        ).exp()
        similarity_SN = scenes.similarity_SN * trust_S4[:, :1]
        looks_SQN = self.what(what_SQD) @ seen_SNC.mT + (names_SQK * self.name_gain_Q[:, None]) @ kind_SNK.mT
        same_SNM = kind_SNK @ _of_context(kind_SNK, scenes.context_SM).mT
        place_SQN = self._place(scenes, layout, where_SQD, looks_SQN, seen_SNC, same_SNM)
        pairs_SNMH = self.pairs(torch.cat([layout.pair_SNMC, same_SNM[..., None]], dim=3))
        if self.from_predicates:
            known = self.from_predicates(4 * scenes.predicates_SNMK.float())
            pairs_SNMH = pairs_SNMH + functional.pad(known, (0, 0, 0, pairs_SNMH.shape[2] - known.shape[2]))
        fits_SNMQ = (pairs_SNMH.flatten(1, 2) @ self.how(how_SQD).mT).view(*same_SNM.shape, -1)
        relation_SN, anchors_SNM = torch.zeros_like(similarity_SN), torch.full_like(same_SNM, _FAR)
        for round_ in range(1, self.config.rounds):
            earlier_SM = (looks_SQN[:, round_ - 1] + place_SQN[:, round_ - 1] + relation_SN).gather(
                1, scenes.context_SM
            )
            belief_SM = earlier_SM.masked_fill(~layout.is_real_SM, _FAR).log_softmax(dim=1)
            anchors_SNM = belief_SM[:, None] + fits_SNMQ[..., round_]
            relation_SN = anchors_SNM.logsumexp(dim=2)
        learned_SN3 = torch.stack([looks_SQN[:, -1], place_SQN[:, -1], relation_SN], dim=2) * trust_S4[:, None, 3:]
        prior_SN1 = scenes.prior_SN2 @ trust_S4[:, 1:3, None]
        named_SK = names_SQK[:, -1] + self.named(what_SQD[:, -1])
        evidence_S3 = _evidence(scenes, kind_SNK, named_SK).detach()
        return Reasoning(
            terms_SN5=torch.cat([similarity_SN[..., None], prior_SN1, learned_SN3], dim=2),
            words_SQT=attention[:, 0],
            anchors_SNM=anchors_SNM - relation_SN[..., None],
            category_logits_LNK=logits_LNK,
            named_logits_SK=named_SK,
            evidence_S3=evidence_S3,
            no_match_S=(evidence_S3 @ self.calibration_4[:3] + self.calibration_4[3]).sigmoid(),
        )

    def _recognise(self, scenes: Scenes) -> tuple[Tensor, Tensor, Tensor]:
        """Each candidate's share in each category, the guess behind it, and its [S, N, C] embedding."""
        labels_SN1, count = scenes.labels_SN[..., None], self.config.categories
        given_SNK = (labels_SN1 == torch.arange(1, count + 1, device=labels_SN1.device)).float()
        guess_SNK, seen_SNC = (
            torch.full_like(given_SNK, 1 / count),
            given_SNK.new_zeros(*given_SNK.shape[:2], _LOOKS_WIDTH),
        )
        logits_LNK = given_SNK[:0]
        if self.classify and self.see:
            looks_LNC = scenes.looks_LNC - self.looks_mean_C
            logits_LNK = self.classify(10 * looks_LNC)
            guess_SNK = guess_SNK.index_copy(0, scenes.seen_L, logits_LNK.detach().softmax(dim=2))
            seen_LNC = functional.dropout(4 * self.see(looks_LNC), 0.5, self.training)
            seen_SNC = seen_SNC.index_copy(0, scenes.seen_L, seen_LNC)
        kind_SNK = torch.where(labels_SN1 > 0, given_SNK, guess_SNK)
        return kind_SNK, logits_LNK, kind_SNK @ (self.kinds + self.from_names(8 * self.names_KC)) + seen_SNC

    def _place(
        self, scenes: Scenes, layout: Layout, where_SQD: Tensor, looks_SQN: Tensor, seen_SNC: Tensor, same_SNM: Tensor
    ) -> Tensor:
        """[S, Q, N]. People count among a kind, leaving out the tiny ones, or among those that fit the description."""
        not_tiny_SNM = (4 - 6 * layout.gaps_SNM3[..., 2]).sigmoid()
        of_kind = layout.among(torch.stack([same_SNM, same_SNM * not_tiny_SNM], dim=2))[1]
        static_SND = self.static(torch.cat([layout.own_SNC, of_kind.flatten(2), 0.3 * seen_SNC], dim=2))
        looks_SQM = _of_context(looks_SQN.mT, scenes.context_SM).mT.masked_fill(~layout.is_real_SM[:, None], _FAR)
        matches_SQM = (2 * (looks_SQM - looks_SQM.amax(dim=2, keepdim=True)) + 4).sigmoid()
        ranks_SNQAR, of_matches = layout.among(matches_SQM[:, None])
        places_SNQD = self.places(static_SND[:, :, None] + self.among_matches(of_matches))
        query_SQD, order_SQA, rank_SQR = self.where(where_SQD).split([self.config.width, _ORDERS, _RANKS], dim=2)
        # The order and the rank are read apart, so that they combine in ways that no training sentence had.
        ordinal_SQC = ((3 * order_SQA).softmax(dim=2)[..., None] * 3 * rank_SQR[:, :, None]).flatten(2)
        place_SNQ = (places_SNQD * query_SQD[:, None]).sum(dim=3)
        return (place_SNQ + (ranks_SNQAR.flatten(3) * ordinal_SQC[:, None]).sum(dim=3)).mT


def _evidence(scenes: Scenes, kind_SNK: Tensor, named_SK: Tensor) -> Tensor:
    """[S, 3]: the log-odds that the named category is there, the best similarity, and the best of that category."""
    named_SN = (kind_SNK @ named_SK.softmax(dim=1)[..., None])[..., 0] * scenes.mask_SN
    present_S = ((kind_SNK * scenes.mask_SN[..., None]).amax(dim=1) * named_SK.softmax(dim=1)).sum(dim=1)
    similarity_SN = scenes.similarity_SN.masked_fill(~scenes.mask_SN, _FAR)
    together_S = (similarity_SN + (named_SN + 1e-4).log()).amax(dim=1)
    return torch.stack([present_S.logit(1e-4), similarity_SN.amax(dim=1), together_S], dim=1)


def reasoner_losses(found: Reasoning, scenes: Scenes, target_S: Tensor, categories_SN: Tensor) -> dict[str, Tensor]:
    """`categories_SN` count from 1. They teach the model to guess labels, whether or not it is shown them.

    A sentence that pads the batch has the target -100, and no categories.
    """
    ranking = functional.cross_entropy(found.scores_SN.masked_fill(~scenes.mask_SN, _FAR), target_S)
    category_S = categories_SN.gather(1, target_S.clamp_min(0)[:, None])[:, 0]
    named = functional.cross_entropy(found.named_logits_SK, category_S - 1, ignore_index=-1)
    labels = categories_SN[scenes.seen_L].flatten() - 1
    guessed = functional.cross_entropy(
        found.category_logits_LNK.flatten(0, 1), labels, ignore_index=-1, reduction="sum"
    )
    guessed = guessed / (labels >= 0).sum().clamp_min(1)
    return {"loss": ranking + 0.3 * named + guessed, "ranking": ranking, "named": named, "guessed": guessed}
