"""MAttNet in plain PyTorch: each sentence is encoded once, and every pair is scored on its own, with nothing folded.

It uses a factored model's weights, so it is both the reference of that model's test and the benchmark's peer.
"""

import functools

import torch
from torch.nn.utils import rnn


@functools.cache
def _build_stock_lstm(lstm):
    """`nn.LSTM` on the model's own parameters."""
    stock = torch.nn.LSTM(lstm.hidden_size, lstm.hidden_size, batch_first=True, bidirectional=True, device="meta")
    for name, parameter in lstm.named_parameters():
        setattr(stock, name, parameter)
    stock.flatten_parameters()
    return stock


def _encode_sentences(language, sentences, lengths):
    """Each sentence's phrases [S, M, D] and module weights [S, M]. `lengths` [S] is on the host."""
    words = language.project(language.embedding(sentences.gather_tokens(sentences.words_BL)))
    packed = rnn.pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
    hidden, (final, _) = _build_stock_lstm(language.lstm)(packed)
    hidden, _ = rnn.pad_packed_sequence(hidden, batch_first=True, total_length=words.shape[1])
    attention = language.attend(hidden).masked_fill(sentences.is_padding_ST[..., None], -torch.inf).softmax(dim=1)
    return attention.transpose(1, 2) @ words, language.weigh(torch.cat(list(final), dim=1)).softmax(dim=1)


def count_tokens(batch):
    return (~batch.sentences.is_padding_ST).sum(dim=1).cpu()


def plain_scores(model, batch, grids=None, shares_regions=False, lengths=None):
    """[P] scores. `grids`, if given, are the pairs' own C3 and C4 grids.

    With `shares_regions` they are those of the batch's distinct regions, and each region's cells are encoded once.
    `lengths` is the result of `count_tokens`, for a caller that must not wait for the device.
    """
    candidates, region, subject = batch.candidates, batch.pairs.region_P, model.subject
    encoded = _encode_sentences(model.language, batch.sentences, count_tokens(batch) if lengths is None else lengths)
    phrases, weights = (values[batch.pairs.sentence_P] for values in encoded)
    c3, c4 = (grid.float() for grid in grids or (grid[region] for grid in candidates.grids_RGC))
    units = [torch.nn.functional.normalize(grid, dim=2) for grid in (c3, c4)]
    blob = subject.fuse(torch.cat(units, dim=2) * subject.tap_scale.scale)
    blob = subject.fuse_norm(blob.flatten(0, 1)).relu().view_as(blob)
    cells = torch.cat([subject.top_scale(c4), subject.blob_scale(blob)], dim=2)
    query = subject.phrase_scale(phrases[:, 0])[:, None]
    if shares_regions:
        of_cell, of_query = subject.attend.weight.split([cells.shape[2], query.shape[2]], dim=1)
        hidden, cells = (cells @ of_cell.T)[region] + query @ of_query.T + subject.attend.bias, cells[region]
    else:
        hidden = subject.attend(torch.cat([cells, query.expand(-1, cells.shape[1], -1)], dim=2))
    attention = subject.attend_out(hidden.tanh()).softmax(dim=1)

    def match(name, visual, phrase):
        return (model.visual[name](visual) * model.phrase[name](phrase)).sum(dim=1)

    own = candidates._replace(box_R5=candidates.box_R5[region], offsets_RN5=candidates.offsets_RN5[region])
    edges, relationship = candidates.edges_RN[region], model.relationship
    context = relationship.context_scale(candidates.context_XC[candidates.edge_ends_E2[edges, 1]].float())
    neighbours = relationship.project(
        torch.cat([context, relationship.offset_scale(candidates.edge_offsets_E5[edges])], dim=2)
    )
    related = match("relationship", neighbours.flatten(0, 1), phrases[:, 2].repeat_interleave(edges.shape[1], dim=0))
    related = related.view_as(edges).masked_fill(edges < 0, -2).amax(dim=1) * (edges >= 0).any(dim=1)
    scores = [
        match("subject", (attention.mT @ cells)[:, 0], phrases[:, 0]),
        match("location", model.location(own), phrases[:, 1]),
        related,
    ]
    return (torch.stack(scores, dim=1) * weights).sum(dim=1)
