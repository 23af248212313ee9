import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from roicache.runtime.device import choose_device, free_memory
from roicache.runtime.transfers import download, upload
from simulated import SIM, StreamRaceError, counting, memory_in_use, memory_limit


def numbers():
    return torch.arange(6.0, device=SIM)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(6),
        lambda x: torch.ones(6).add_(x),
        lambda x: torch.tensor(0.0).add_(x.sum()),
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: nn.Linear(6, 2)(x),
        lambda x: torch.ones(6)[x.long()],
        lambda x: x.gather(0, torch.tensor([1])),
        lambda x: functional.embedding(torch.tensor([1]), x.view(3, 2)),
        lambda x: torch.where(torch.ones(6, dtype=torch.bool), x, x),
    ],
)
def test_a_planted_device_mix_fails(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(numbers())


def test_numpy_needs_a_download():
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match=r"Tensor\.cpu"):
            convert(numbers())


@pytest.mark.parametrize(
    "hidden",
    [
        lambda x: x.sum().item(),
        lambda x: 1 if x.any() else 0,
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[: x.argmax()],
        lambda x: torch.ones(2).to(SIM),
        lambda x: torch.tensor([1, 2], device=SIM),
        lambda x: x[[1, 2]],
        lambda x: x[torch.tensor([1, 2])],
        lambda x: x[x > 2],
        lambda x: x.__setitem__(x > -1, x + 1),
        lambda x: x.__setitem__(x.long(), 1.0),
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 2),
        lambda x: x.unique(),
        lambda x: x.long().bincount(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.equal(x, x),
        lambda x: torchvision.ops.nms(x[None, :4], x[:1], 0.5),
        lambda x: torch.sim.synchronize(),
    ],
)
def test_a_hidden_wait_is_counted_and_located(hidden):
    x = numbers()
    with counting() as counts:
        hidden(x)
    assert counts.waits == 1, counts
    assert f"test_simulator.py:{hidden.__code__.co_firstlineno} " in repr(counts)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x * torch.tensor(2.0) % 3,
        lambda x: x[x.long()],
        lambda x: x.__setitem__(x > 2, 0.0),
        lambda x: x.__setitem__(0, 1.0),
        lambda x: x.repeat_interleave(x.long(), output_size=15),
        lambda x: x.repeat_interleave(2),
        lambda x: functional.one_hot(x.long(), 6),
        lambda x: torch.where(x > 2, x, 0.0).topk(2),
        lambda x: torch.ones(2).to(SIM, non_blocking=True),
    ],
)
def test_what_cuda_queues_is_no_wait(work):
    x = numbers()
    with counting() as counts:
        work(x)
    assert counts.waits == 0, counts


def test_views_share_memory_and_launch_nothing():
    x = numbers()
    with counting() as counts:
        column = x.view(2, 3).t()[1].unsqueeze(0).expand(1, 2).detach()
        assert counts.operations == 0
        column.mul_(10)
    assert counts.operations == 1
    assert x.tolist() == [0, 10, 2, 3, 40, 5]
    assert torch.add(x, 1, out=x.new_empty(0)).tolist() == [1, 11, 3, 4, 41, 6]


def test_a_batch_travels_in_one_copy_each_way_from_any_thread():
    def round_trip():
        batch = upload({"ids": np.arange(3), "values": torch.ones(3, 2).bfloat16()}, choose_device(SIM))
        return download(batch["ids"] + 1, batch["values"] * 2)

    with counting() as counts, ThreadPoolExecutor(1) as pool:
        ids, values = pool.submit(round_trip).result()
    assert (counts.uploads, counts.downloads, counts.waits) == (1, 1, 1)
    assert ids.tolist() == [1, 2, 3] and values.tolist() == [[2, 2]] * 3


def test_memory_runs_out_and_comes_back():
    before = memory_in_use()
    with memory_limit(1000):
        view = torch.zeros(200, device=SIM)[:1]
        assert free_memory(choose_device(SIM)) == 200
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(100, device=SIM)
        del view
        torch.zeros(250, device=SIM)
    assert memory_in_use() == before


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.bag, self.words = nn.EmbeddingBag(9, 8), nn.Embedding(9, 8)
        self.lstm, self.gru = nn.LSTM(8, 4, batch_first=True, bidirectional=True), nn.GRU(8, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, images, boxes, tokens):
        regions = torchvision.ops.roi_align(self.trunk(images), boxes, 2).mean((2, 3))
        words = self.attention(self.gru(self.lstm(self.words(tokens))[0])[0])
        return functional.cross_entropy(words.mean(1) + self.bag(tokens) + regions, tokens[:, 0])


def inputs():
    boxes = torch.tensor([[0.0, 0, 0, 3, 3], [1, 1, 1, 4, 4]])
    return torch.linspace(-1, 1, 600).sin().view(2, 3, 10, 10), boxes, torch.tensor([[1, 2, 8], [4, 5, 6]])


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
def test_training_matches_the_cpu_without_a_wait(options):
    torch.manual_seed(0)
    start, losses = Everything(), {}
    for device in (torch.device("cpu"), choose_device(SIM)):
        model = copy.deepcopy(copy.deepcopy(start).to(device))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, **options)
        with counting() as counts:
            for _ in range(3):
                optimizer.zero_grad()
                (loss := model(*upload(inputs(), device))).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        losses[device.type] = loss.item()
    assert counts.waits == 0 and any("backward" in site for site in counts.operation_sites), counts
    assert losses[SIM] == pytest.approx(losses["cpu"], rel=1e-3)
    torch.save(model.state_dict(), saved := io.BytesIO())
    start.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), map_location="cpu"))
    assert torch.equal(start.bag.weight, model.bag.weight.cpu())


def test_autocast_follows_cudas_policy():
    layer = nn.Linear(6, 2).to(SIM)
    with torch.autocast(SIM, torch.bfloat16):
        hidden = layer(numbers())
        chances = hidden.softmax(0)
    chances[0].backward()
    assert (hidden.dtype, chances.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


def test_a_transformers_model_matches_the_cpu():
    from transformers import SiglipVisionConfig, SiglipVisionModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = SiglipVisionModel(SiglipVisionConfig(**sizes, image_size=10, patch_size=5)).eval()
    with torch.inference_mode():
        expected = model(inputs()[0]).pooler_output
    model.to(SIM)
    with torch.inference_mode():
        torch.testing.assert_close(model(inputs()[0].to(SIM)).pooler_output.cpu(), expected)


@pytest.mark.parametrize("ordering", ["none", "wait_stream", "synchronize", "event", "item"])
def test_reading_another_streams_result_needs_a_wait(ordering):
    producer, consumer, event = torch.sim.Stream(), torch.sim.Stream(), torch.sim.Event()
    with torch.sim.stream(producer):
        values = numbers()
        event.record(producer)
        if ordering == "item":
            values.sum().item()
    if ordering == "wait_stream":
        consumer.wait_stream(producer)
    elif ordering in ("synchronize", "event"):
        (event if ordering == "event" else producer).synchronize()
    with torch.sim.stream(consumer):
        if ordering == "none":
            with pytest.raises(StreamRaceError):
                values[1:].sum()
        else:
            assert values[1:].sum().item() == 15
