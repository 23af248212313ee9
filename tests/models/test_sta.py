from types import SimpleNamespace

import numpy as np
import pytest
import torch

from roicache.models.sta import CYCLE_WEIGHT, STA, Assembler, STAConfig, weak_loss


def test_f_and_g_learn_a_known_transfer():
    """Objects are subjects moved by a fixed vector. The two samples of a step are unrelated."""
    torch.manual_seed(0)
    shape, shift = (1, 1, 3), torch.tensor([1.0, -0.6, 0.8])
    assembler = Assembler(shape)
    judges = torch.optim.Adam(assembler.discriminators.parameters(), 3e-4, (0.5, 0.9))
    transfers = torch.optim.Adam(
        [*assembler.to_object.parameters(), *assembler.to_subject.parameters()], betas=(0.5, 0.9)
    )

    def sample():
        return 0.2 * torch.randn(32, *shape)

    def errors():
        subjects = sample()
        there, back = (
            assembler.to_object(subjects) - (subjects + shift),
            assembler.to_subject(subjects + shift) - subjects,
        )
        return there.abs().mean().item(), back.abs().mean().item()

    assert min(errors()) > 0.6
    for step in range(400):
        subjects, objects = sample(), sample() + shift
        judges.zero_grad()
        assembler.discriminator_loss(assembler.real_and_fake(subjects, objects)).backward()
        judges.step()
        transfers.zero_grad()
        transfers.param_groups[0]["lr"] = 5e-2 * (1 - step / 400)
        adversarial, cycle = assembler.transfer_losses(subjects, objects)
        (adversarial + CYCLE_WEIGHT * cycle).backward()
        transfers.step()
    assert max(errors()) < 0.25


def test_the_authors_dense_transfers_have_their_stated_size():
    with torch.device("meta"):
        assembler = Assembler((7, 7, 128), dense=True)
    assert round(sum(weight.numel() for weight in assembler.to_object.parameters()) / 1e6, 1) == 78.7
    assert round(sum(weight.numel() for weight in assembler.discriminators[0].parameters()) / 1e6, 1) == 34.1


def test_the_split_first_layer_is_the_mlp_on_the_concatenation():
    torch.manual_seed(0)
    classifier = STA(STAConfig(shape=(2, 2, 3), predicates=4, oa_channels=0, hidden=8)).eval().classifier
    regions, (subject, target) = torch.randn(3, 2, 2, 3), torch.tensor([[0, 0, 2], [1, 2, 1]])
    joined = torch.cat([regions[subject].flatten(1), regions[target].flatten(1)], dim=1)
    weight = torch.cat([classifier.subject.weight, classifier.object.weight], dim=1)
    expected = classifier.rest(joined @ weight.T + classifier.subject.bias)
    pairs = torch.stack([subject, target], dim=1)
    for count in (3, 2):  # with fewer pairs than regions, only the pairs' regions pass the layer
        torch.testing.assert_close(classifier(regions, SimpleNamespace(pairs=pairs[:count])), expected[:count])


def test_the_weak_loss_by_hand():
    logits = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log()
    assert weak_loss(logits, torch.tensor([0, 0]), torch.tensor([[1.0, 0]])) == pytest.approx(-2 * np.log(0.7))
