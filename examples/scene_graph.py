"""A scene-graph model of your own: python examples/scene_graph.py CACHE [TAP]"""

import sys

import torch
from torch import nn

from roicache import RelationData, RelationScores, evaluate, fit, format_results, relation_loss


class SceneGraph(nn.Module):
    def __init__(self, tap, channels, categories, predicates, width=128):
        super().__init__()
        self.tap = tap
        self.objects = nn.Sequential(nn.LayerNorm(channels), nn.Dropout(0.5), nn.Linear(channels, 1 + categories))
        self.labels = nn.Embedding(1 + categories, 32)
        nn.init.normal_(self.labels.weight, std=0.1)
        self.pairs = nn.Sequential(nn.Linear(64 + 24, width), nn.ReLU(), nn.Dropout(0.3))
        self.predicates, self.related = nn.Linear(width, predicates), nn.Linear(width, 1)

    def forward(self, batch):
        ends = self.labels(batch.categories[batch.pairs]).flatten(1)
        pairs = self.pairs(torch.cat([ends, batch.geometry], dim=1))
        objects = self.objects(batch.features[self.tap])
        return RelationScores(self.predicates(pairs), self.related(pairs)[:, 0], objects)


if __name__ == "__main__":
    tap = (sys.argv[2] if len(sys.argv) > 2 else "roi512") + "_mean"
    data = RelationData(sys.argv[1], taps=[tap])
    torch.manual_seed(0)
    model = SceneGraph(tap, data.channels[tap], len(data.categories), len(data.predicates))
    run = fit(model, relation_loss, data, run="runs/scene-graph", steps=300, learning_rate=1e-2)
    print(format_results(evaluate(model, data, run)))
