"""A small grounding model: python examples/grounding.py CACHE RUN [TAP]"""

import sys

import torch
from torch import nn
from torch.nn import functional

from roicache import ReferringData, evaluate, fit, format_results, referring_loss


class Grounder(nn.Module):
    """A candidate's score is the product of a bag of words and its looks, category and place."""

    def __init__(self, data, tap, width=128):
        super().__init__()
        self.tap = tap
        self.words = nn.EmbeddingBag(len(data.vocabulary), width, padding_idx=0)
        self.looks = nn.Linear(data.cache.row_shape(tap)[-1], width)
        self.category = nn.Embedding(len(data.categories) + 1, width)
        self.place = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width))
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, batch):
        looks = self.looks(functional.normalize(batch.features[self.tap], dim=2))
        candidates = looks + self.category(batch.categories) + self.place(8 * batch.boxes - 4)  # [S, N, width]
        return torch.einsum("sd,snd->sn", self.words(batch.tokens), candidates)


def main(cache, run, tap="c4_mean"):
    torch.manual_seed(0)
    data = ReferringData(cache, "refcoco", taps=[tap])
    model = Grounder(data, tap)
    fit(model, referring_loss, data, run=run, steps=200, batch_size=64, learning_rate=3e-3)
    return evaluate(model, data, run)


if __name__ == "__main__":
    print(format_results(main(*sys.argv[1:])))
