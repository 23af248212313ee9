"""MAttNet (Yu et al., 2018), factored: each region and each sentence is encoded once, then pairs are combined.

Suffixes name the dimensions: R candidate regions, G grid cells, C channels, S sentences, T tokens, M modules,
B rows of L packed tokens, P pairs, J pairs of one region, N neighbours of a candidate, E edges (candidate, neighbour),
X context regions, A attributes, K categories, D the width.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import BatchNorm, Linear, NormScale, linear, rows, unit_length
from .matching import Embedder, RowGroups, embed_all
from .recurrent import LSTM
from .text_encoder import frozen_bert

NEIGHBOURS = 5
BOX_FEATURES = 5
ORDINAL_FEATURES = 26
OVERLAP_FEATURES = 3
_MASKED_LOGIT = -1e4  # finite, so that a row of padding gives no NaN


@dataclass(frozen=True, kw_only=True)
class MAttNetConfig:
    channels: tuple[int, ...]  # of each tap; the last is the paper's C4
    words: int
    attributes: int = 0
    categories: int = 0  # if not 0, each candidate's category is an input; index 0 is "unknown"
    text_encoder: dict[str, object] | None = None
    width: int = 512
    modular: bool = True
    location: bool = True
    relative_location: bool = True
    relation: bool = True
    attention: bool = True
    ordinals: bool = False
    pairwise_relation: bool = False

    @property
    def word_channels(self) -> int:
        return int(str(self.text_encoder["hidden_size"])) if self.text_encoder else self.width

    @property
    def modules(self) -> list[str]:
        if not self.modular:
            return ["whole"]
        return ["subject", *["location"] * self.location, *["relationship"] * self.relation]


class Candidates(NamedTuple):
    grids_RGC: list[Tensor]  # one for each tap; G is 1 for a tap that is one vector
    category_R: Tensor
    box_R5: Tensor
    offsets_RN5: Tensor  # to the nearest of the same category; zeros where there are fewer
    ordinals_R: Tensor  # [R, ORDINAL_FEATURES]
    context_XC: Tensor  # spatial means of the last tap
    context_category_X: Tensor
    edge_ends_E2: Tensor  # the candidate and its neighbour, as context rows
    edge_offsets_E5: Tensor
    edge_overlap_E3: Tensor
    edges_RN: Tensor  # each candidate's edges; -1 where there are fewer


class Sentences(NamedTuple):
    """Packed into rows, several to a row, with a separator between them. The LSTM then sees little padding."""

    words_BL: Tensor  # token ids, or the text encoder's [B, L, C] vectors
    is_separator_BL: Tensor
    row_S1: Tensor
    columns_ST: Tensor  # of each token; any valid column at padding
    is_padding_ST: Tensor
    end_columns_S2: Tensor  # of the last and the first token, where the LSTM's two directions end

    def gather_tokens(self, values_BLC: Tensor, columns: Tensor | None = None) -> Tensor:
        """Return [S, T, C], or the values at other [S, ...] `columns`."""
        columns = self.columns_ST if columns is None else columns
        return rows(values_BLC.flatten(0, 1), columns.add(self.row_S1, alpha=values_BLC.shape[1]))


class Pairs(NamedTuple):
    region_P: Tensor
    sentence_P: Tensor
    slot_P: Tensor  # the pair's column in `pairs_RJ`
    pairs_RJ: Tensor  # each region's pairs; any pair where it has fewer


class Masks(NamedTuple):
    """Float32, and 0 for the rows that pad a training batch to a fixed shape. All are None without padding."""

    region_R: Tensor | None = None
    sentence_S: Tensor | None = None
    pair_P: Tensor | None = None
    edge_E: Tensor | None = None


class Scores(NamedTuple):
    total_P: Tensor
    by_module_PM: Tensor
    module_weights_SM: Tensor
    word_attention_SMT: Tensor
    cell_attention_PG: Tensor | None  # None where all cells count alike
    attribute_logits_RA: Tensor | None


class Phrases(NamedTuple):
    phrases_SMD: Tensor
    module_weights_SM: Tensor
    word_attention_SMT: Tensor
    final_SD: Tensor  # of both directions, so twice as wide


def _attended(attention_SMT: Tensor, values_STC: Tensor) -> Tensor:
    """[S, M, C]. On a CPU in float32: see `linear`."""
    with torch.autocast("cpu", enabled=False):
        return attention_SMT.bmm(values_STC.float())


class Language(nn.Module):
    """With a text encoder, `embedding` is frozen and a batch brings its output, which is computed once."""

    def __init__(self, config: MAttNetConfig) -> None:
        super().__init__()
        width, modules = config.width, len(config.modules)
        self.embedding = frozen_bert(config.text_encoder) if config.text_encoder else nn.Embedding(config.words, width)
        self.project = nn.Sequential(
            nn.Dropout(0.1 if config.text_encoder else 0.5), Linear(config.word_channels, width), nn.ReLU()
        )
        self.lstm = LSTM(width, width, bidirectional=True)
        self.attend, self.weigh = Linear(2 * width, modules), Linear(2 * width, modules)

    def forward(self, sentences: Sentences) -> Phrases:
        raw_BL = sentences.words_BL
        words_BLD = self.project(raw_BL.float() if raw_BL.is_floating_point() else self.embedding(raw_BL)).float()
        hidden_BLD = self.lstm(words_BLD, sentences.is_separator_BL)
        ends_S2D, width = sentences.gather_tokens(hidden_BLD, sentences.end_columns_S2), words_BLD.shape[2]
        final_SD = torch.cat([ends_S2D[:, 0, :width], ends_S2D[:, 1, width:]], dim=1)
        logits_SMT = sentences.gather_tokens(self.attend(hidden_BLD).float()).mT
        attention_SMT = logits_SMT.masked_fill(sentences.is_padding_ST[:, None], _MASKED_LOGIT).softmax(dim=2)
        phrases_SMD = _attended(attention_SMT, sentences.gather_tokens(words_BLD))
        return Phrases(phrases_SMD, self.weigh(final_SD).float().softmax(dim=1), attention_SMT, final_SD)


class Subject(nn.Module):
    """The per-channel scales are folded into the weights, so the large grids need no gradient of their own."""

    def __init__(self, config: MAttNetConfig) -> None:
        super().__init__()
        width, top = config.width, config.channels[-1]
        self.channels, self.outputs = list(config.channels), top + width
        self.tap_scale, self.top_scale, self.blob_scale = (
            NormScale(sum(self.channels)),
            NormScale(top),
            NormScale(width),
        )
        self.fuse, self.fuse_norm = Linear(sum(self.channels), width), BatchNorm(width)
        self.attributes = (
            nn.Sequential(nn.Dropout(0.2), Linear(width, config.attributes)) if config.attributes else None
        )
        self.attention = config.attention
        if config.attention:
            self.phrase_scale = NormScale(width)
            self.attend, self.attend_out = Linear(top + 2 * width, width), Linear(width, 1)

    def forward(
        self, grids: list[Tensor], phrase_SD: Tensor, pairs: Pairs, mask_R: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Pooled features, attention [P, G] and attribute logits [R, A].

        The features are [P, C + D]; without attention they do not depend on the sentence, and are [R, C + D].
        """
        units = [unit_length(grid) for grid in grids]
        weights = (self.fuse.weight * self.tap_scale.scale).split(self.channels, dim=1)
        fused_RGD = linear(units[-1], weights[-1], self.fuse.bias)
        for unit_RGC, weight_DC in zip(units[:-1], weights):
            fused_RGD = fused_RGD + linear(unit_RGC, weight_DC)
        blob_RGD = self._normalize_cells(fused_RGD, mask_R).relu().view_as(fused_RGD)
        logits_RA = self.attributes(blob_RGD.mean(dim=1)).float() if self.attributes else None
        _, cells, width = blob_RGD.shape
        top_RGC, blob_RGD = units[-1], unit_length(blob_RGD)
        scale_C = torch.cat([self.top_scale.scale, self.blob_scale.scale])
        if not self.attention or cells == 1:
            return torch.cat([top_RGC.mean(dim=1), blob_RGD.mean(dim=1)], dim=1) * scale_C, None, logits_RA
        of_cell, of_phrase = self.attend.weight.split([len(scale_C), width], dim=1)
        of_top, of_blob = (of_cell * scale_C).split([self.channels[-1], width], dim=1)
        keys_RGD = linear(top_RGC, of_top) + linear(blob_RGD, of_blob)
        query_SD = linear(self.phrase_scale(phrase_SD), of_phrase, self.attend.bias)
        terms_PGD = keys_RGD.index_select(0, pairs.region_P).add_(rows(query_SD, pairs.sentence_P)[:, None]).tanh_()
        # The layer's bias cancels in the softmax.
        attention_PG = (terms_PGD @ self.attend_out.weight.flatten()).float().softmax(dim=1)
        # Grouped by region, so that a wide grid is never copied for each of its pairs.
        grouped_RJG = rows(attention_PG, pairs.pairs_RJ)
        index_P = pairs.slot_P.add(pairs.region_P, alpha=grouped_RJG.shape[1])
        pooled = [
            rows(grouped_RJG.bmm(grid).flatten(0, 1), index_P)
            if grid.shape[1] > 1
            else rows(grid[:, 0], pairs.region_P)
            for grid in (top_RGC, blob_RGD)
        ]
        return torch.cat(pooled, dim=1) * scale_C, attention_PG, logits_RA

    def _normalize_cells(self, fused_RGD: Tensor, mask_R: Tensor | None) -> Tensor:
        """Return [R * G, D], batch-normalized over the cells of the real regions."""
        if mask_R is None or not self.training:
            return self.fuse_norm(fused_RGD.flatten(0, 1))
        cell_mask = mask_R[:, None].expand(fused_RGD.shape[:2]).flatten()
        return RowGroups([cell_mask]).apply_batch_norms([self.fuse_norm], fused_RGD.flatten(0, 1))


class Location(nn.Module):
    def __init__(self, config: MAttNetConfig) -> None:
        super().__init__()
        offsets = NEIGHBOURS * BOX_FEATURES * config.relative_location
        self.box_scale = NormScale(BOX_FEATURES)
        self.offset_scale = NormScale(offsets) if offsets else None
        self.ordinals = config.ordinals
        self.project = Linear(BOX_FEATURES + offsets + (ORDINAL_FEATURES + BOX_FEATURES) * self.ordinals, config.width)

    def forward(self, candidates: Candidates) -> Tensor:
        """[R, D]."""
        inputs = [self.box_scale(candidates.box_R5)]
        if self.offset_scale:
            inputs.append(self.offset_scale(candidates.offsets_RN5.flatten(1)))
        if self.ordinals:  # times 10, to stand beside the scaled inputs
            inputs += [10 * candidates.ordinals_R, 20 * candidates.box_R5 - 10]
        return self.project(torch.cat(inputs, dim=1))


class Relationship(nn.Module):
    def __init__(self, config: MAttNetConfig) -> None:
        super().__init__()
        channels, width = config.channels[-1], config.width
        self.context_scale, self.offset_scale = NormScale(channels), NormScale(BOX_FEATURES)
        self.project = Linear(channels + BOX_FEATURES, width)
        self.own = Linear(channels, width, bias=False) if config.pairwise_relation else None
        self.overlap = Linear(OVERLAP_FEATURES, width, bias=False) if config.pairwise_relation else None

    def forward(self, candidates: Candidates, category_XD: Tensor | None) -> Tensor:
        """[E, D]: one row for each neighbour that exists."""
        context_XC, scale_C = functional.normalize(candidates.context_XC.float(), dim=1), self.context_scale.scale
        of_context, of_offsets = self.project.weight.split([context_XC.shape[1], BOX_FEATURES], dim=1)
        own_E, neighbour_E = candidates.edge_ends_E2.unbind(dim=1)
        context_XD = linear(context_XC, of_context * scale_C, self.project.bias)
        edges_ED = rows(context_XD if category_XD is None else context_XD + category_XD, neighbour_E)
        edges_ED = edges_ED + linear(self.offset_scale(candidates.edge_offsets_E5), of_offsets)
        if self.own and self.overlap:
            edges_ED = edges_ED + rows(linear(context_XC, self.own.weight * scale_C), own_E)
            edges_ED = edges_ED + self.overlap(candidates.edge_overlap_E3)
        return edges_ED


class NameMatch(nn.Module):
    """How close a phrase's words are to each category's name, by the text encoder: "guy" is near "person" untrained."""

    names_KC: Tensor

    def __init__(self, categories: int, channels: int, modules: int) -> None:
        super().__init__()
        self.register_buffer("names_KC", torch.zeros(categories, channels))
        self.gain_M = nn.Parameter(torch.ones(modules))

    def forward(self, sentences: Sentences, attention_SMT: Tensor) -> Tensor:
        """[S, M, K]."""
        cosine_STK = sentences.gather_tokens(linear(unit_length(sentences.words_BL), self.names_KC))
        return _attended(attention_SMT, cosine_STK) * self.gain_M[:, None]


class MAttNet(nn.Module):
    def __init__(self, config: MAttNetConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.language, self.subject = Language(config), Subject(config)
        self.location = Location(config) if config.location else None
        self.relationship = Relationship(config) if "relationship" in config.modules else None
        self.category = nn.Embedding(config.categories, width) if config.categories else None
        self.name_match = None
        if config.categories and config.text_encoder:
            self.name_match = NameMatch(config.categories, config.word_channels, len(config.modules))
        subject = self.subject.outputs + width * bool(config.categories)
        visual = {"subject": subject, "whole": subject + width * config.location}
        self.visual = nn.ModuleDict({name: Embedder(visual.get(name, width), width) for name in config.modules})
        phrase = width if config.modular else 2 * width
        self.phrase = nn.ModuleDict({name: Embedder(phrase, width) for name in config.modules})

    def forward(self, candidates: Candidates, sentences: Sentences, pairs: Pairs, masks: Masks) -> Scores:
        names = self.config.modules
        phrases_SMD, weights_SM, words_SMT, final_SD = self.language(sentences)
        phrases = phrases_SMD.unbind(dim=1)
        subject, cells_PG, attributes_RA = self.subject(candidates.grids_RGC, phrases[0], pairs, masks.region_R)
        location_RD = self.location(candidates) if self.location else None
        beside = [self.category(candidates.category_R)] if self.category else []
        beside += [location_RD] if location_RD is not None and not self.config.modular else []
        if beside:
            beside = beside if cells_PG is None else [rows(values, pairs.region_P) for values in beside]
            subject = torch.cat([subject, *beside], dim=1)

        visual_inputs = {names[0]: (subject, masks.region_R if cells_PG is None else masks.pair_P)}
        if "location" in names:
            visual_inputs["location"] = (location_RD, masks.region_R)
        if self.relationship:
            category_XD = self.category(candidates.context_category_X) if self.category else None
            visual_inputs["relationship"] = (self.relationship(candidates, category_XD), masks.edge_E)
        phrase_inputs = [(values, masks.sentence_S) for values in (phrases if self.config.modular else [final_SD])]
        inputs, row_masks = zip(*visual_inputs.values(), *phrase_inputs)
        embeddings = embed_all([*self.visual.values(), *self.phrase.values()], inputs, row_masks)
        sizes = [*(values.shape[0] for values in inputs[: len(names)]), len(names) * final_SD.shape[0]]
        *visuals, phrase_embeddings = embeddings.split_with_sizes(sizes)
        phrase_MPD = phrase_embeddings.unflatten(0, (len(names), -1)).index_select(1, pairs.sentence_P)
        match_PMK = rows(self.name_match(sentences, words_SMT), pairs.sentence_P) if self.name_match else None

        # Give each pair one visual row in each module, so that one product scores all modules.
        visuals[0] = rows(visuals[0], pairs.region_P) if cells_PG is None else visuals[0]
        if "location" in names:
            visuals[1] = rows(visuals[1], pairs.region_P)
        if self.relationship:
            match_PK = None if match_PMK is None else match_PMK[:, -1]
            visuals[-1], neighbour_match_P = _select_best_neighbours(
                candidates, pairs, visuals[-1], phrase_MPD.detach()[-1], match_PK
            )
        scores_PM = (torch.stack(visuals) * phrase_MPD).sum(dim=2).T
        if match_PMK is not None:
            own_match_P = match_PMK[:, 0].gather(1, candidates.category_R[pairs.region_P, None])[:, 0]
            matches = [own_match_P, *[torch.zeros_like(own_match_P)] * ("location" in names)]
            scores_PM = scores_PM + torch.stack([*matches, neighbour_match_P] if self.relationship else matches, dim=1)
        total_P = (scores_PM * rows(weights_SM, pairs.sentence_P)).sum(dim=1)
        return Scores(total_P, scores_PM, weights_SM, words_SMT, cells_PG, attributes_RA)


def _select_best_neighbours(
    candidates: Candidates, pairs: Pairs, edges_ED: Tensor, phrase_PD: Tensor, match_PK: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the [P, D] embedding and the [P] name match of each pair's highest-scoring edge.

    Both are 0 for a candidate that is alone in its image.
    """
    match_P = phrase_PD.new_zeros(phrase_PD.shape[0])
    if not edges_ED.shape[0]:
        return torch.zeros_like(phrase_PD), match_P
    edges_PN = rows(candidates.edges_RN, pairs.region_P)
    is_absent_PN, edges_PN = edges_PN < 0, edges_PN.clamp_min(0)
    scores_PN = (rows(edges_ED.detach(), edges_PN) * phrase_PD[:, None]).sum(dim=2)
    if match_PK is not None:
        match_PN = match_PK.gather(1, candidates.context_category_X[candidates.edge_ends_E2[edges_PN, 1]])
        scores_PN = scores_PN + match_PN.detach()
    best_P1 = scores_PN.masked_fill_(is_absent_PN, _MASKED_LOGIT).argmax(dim=1, keepdim=True)
    has_neighbour_P1 = ~is_absent_PN[:, :1]
    if match_PK is not None:
        match_P = (match_PN.gather(1, best_P1) * has_neighbour_P1)[:, 0]
    return rows(edges_ED, edges_PN.gather(1, best_P1).flatten()) * has_neighbour_P1, match_P


def hinge_loss(scores_P: Tensor, mask: Tensor | None = None, margin: float = 0.1) -> Tensor:
    """`scores_P` is three equal blocks: the positives, then a wrong region for each, then a wrong sentence for each.

    `mask` has the length of one block, and is false at padding.
    """
    positive, negatives = scores_P.view(3, -1).split([1, 2])
    losses = (negatives - positive + margin).relu()
    return losses.sum() / losses.shape[1] if mask is None else (losses * mask).sum() / mask.sum()


def softmax_loss(scores_P: Tensor, choices_SK: Tensor, target_S: Tensor, temperature: float = 0.1) -> Tensor:
    """Cross-entropy over each sentence's candidates. `choices_SK` are pair numbers, padded with -1."""
    logits_SK = (rows(scores_P, choices_SK.clamp_min(0)) / temperature).masked_fill(choices_SK < 0, _MASKED_LOGIT)
    return functional.cross_entropy(logits_SK, target_S)


def attribute_loss(logits_RA: Tensor, labels_RA: Tensor, weights_A: Tensor) -> Tensor:
    """Weighted binary cross-entropy, over the regions that have at least one attribute."""
    labelled_R = labels_RA.amax(dim=1)
    losses_R = functional.binary_cross_entropy_with_logits(logits_RA, labels_RA, weights_A, reduction="none").mean(
        dim=1
    )
    return (losses_R * labelled_R).sum() / labelled_R.sum().clamp_min(1)
