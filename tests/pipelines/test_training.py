import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import flags, free_port, snapshot, start, wait_until

from roicache.pipelines.training.phases import epoch_order
from roicache.pipelines.training.run import Run

COMMANDS = {
    "train-mattnet": {"steps": 40, "width": 16, "batch_images": 5},
    "train-sta": {"steps": 20, "pretrain_steps": 30, "hidden": 16, "batch_size": 12},
}


def weights(run):
    return Run(run).read_tensors("model.safetensors")[0]


def test_every_pass_holds_each_item_once():
    stream = np.concatenate([epoch_order(7, position, 3, [0]) for position in range(0, 21, 3)]).reshape(3, 7)
    assert (np.sort(stream) == np.arange(7)).all() and stream[0].tolist() != stream[1].tolist()


@pytest.mark.parametrize("command", COMMANDS)
def test_killed_training_resumes_to_the_same_weights(cli, scene_cache, command):
    arguments = [command, *flags(**COMMANDS[command], cache=scene_cache)]
    process = start(*arguments, "--run", "killed", "--checkpoint-seconds", 0)
    history = Path("killed/history.json")
    wait_until(lambda: process.poll() is not None or (history.exists() and len(json.loads(history.read_text())) > 6))
    process.kill()
    process.communicate()
    assert not Run("killed").is_finished
    again = arguments if command == "train-sta" else ["eval-refcoco"]  # evaluation finishes a run too
    assert "Resuming" in cli(*again, "--run", "killed").err
    assert cli(*arguments, "--run", "calm").code == 0
    torch.testing.assert_close(weights("killed"), weights("calm"), rtol=0, atol=0)


def test_a_finished_run_is_never_replaced_unasked(cli, scene_cache):
    arguments = ["train-mattnet", *flags(cache=scene_cache, steps=2, width=8, run="r")]
    assert cli(*arguments).code == 0
    before = snapshot("r")
    assert "already trained" in cli(*arguments).err
    assert "its seed is 0, not 1" in cli(*arguments, "--seed", 1).err
    assert "holds another run" in cli("train-sta", "--cache", scene_cache, "--run", "r").err
    assert snapshot("r") == before
    assert cli(*arguments, "--seed", 1, "--overwrite").code == 0
    assert snapshot("r")[Path("r/model.safetensors")] != before[Path("r/model.safetensors")]


_REPORT_WEIGHTS = """
import sys, torch
from roicache.pipelines.cli import main
from roicache.pipelines.training import devices, loop

train = loop.Trainer.train
def train_and_tell(self, finish):
    train(self, finish)
    torch.save(dict(self.model.named_parameters()), f"rank{devices.rank()}.pth")
loop.Trainer.train = train_and_tell
main(sys.argv[1:])
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_torchrun_keeps_two_processes_in_step(scene_cache, command):
    Path("entry.py").write_text(_REPORT_WEIGHTS)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    arguments = [command, "--json", *flags(**COMMANDS[command] | {"steps": 4}, cache=scene_cache, run="r")]
    result = subprocess.run([*launch, "--", "entry.py", *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == Run("r").read_json("metrics.json")  # printed once
    torch.testing.assert_close(*(torch.load(f"rank{rank}.pth", "cpu") for rank in (0, 1)), rtol=0, atol=0)
