"""What test_gpu.py runs in its one process that sees the GPU."""

import contextlib
import io
from unittest import mock

import torch

from roicache import ReferringData, fit, referring_loss
from roicache.pipelines.cli import main


def run_command(directory, arguments, captures=True):
    """Return stdout, stderr and the number of graph replays. Without `captures`, padded steps run eagerly."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        for context in (contextlib.chdir(directory), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err)):
            stack.enter_context(context)
        graph_class = torch.cuda.CUDAGraph
        replay = stack.enter_context(
            mock.patch.object(graph_class, "replay", autospec=True, side_effect=graph_class.replay)
        )
        if not captures:
            target = "roicache.pipelines.training.compilation.GraphedUpdate"
            stack.enter_context(mock.patch(target, lambda update, *arguments: update))
        try:
            main(arguments)
        except SystemExit:
            raise AssertionError(err.getvalue()) from None
    return out.getvalue(), err.getvalue(), replay.call_count


class Grounder(torch.nn.Module):
    def __init__(self, word_count):
        super().__init__()
        self.words, self.boxes = torch.nn.Embedding(word_count, 8, padding_idx=0), torch.nn.Linear(4, 8)

    def forward(self, batch):
        return (self.boxes(8 * batch.boxes - 4) * self.words(batch.tokens).sum(dim=1, keepdim=True)).sum(dim=2)


def fit_custom_model(cache, run, compiles):
    """Return the losses, and whether PyTorch recorded a CUDA graph."""
    from torch._inductor.cudagraph_trees import get_manager

    torch.manual_seed(0)
    data = ReferringData(cache)
    options = {"steps": 30, "learning_rate": 0.03, "precision": "fp32", "compile": compiles}
    history = fit(Grounder(len(data.vocabulary)), referring_loss, data, run=run, **options).read_json("history.json")
    manager = get_manager(0, create_if_none_exists=False)
    return [entry["loss"] for entry in history], bool(manager and manager.roots)
