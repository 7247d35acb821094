"""The loop of examples/ddp_loop.py, alone, on two ranks, and killed midway."""

import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import seqloom as sl
from tests.loading.stores import SPECIAL_IDS, random_rows
from tests.recipes.processes import on_ranks
from tests.recipes.training import weights

EXAMPLE = Path(__file__).parents[2] / "examples/ddp_loop.py"


def run_example(store, options, killed_at=None):
    steps = []

    def count_step(*_):
        steps.append(None)
        if len(steps) == killed_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(count_step)
    sys.argv[1:] = map(str, [store, "--steps=12", "--max-tokens=48", "--save-every=3", *options])
    names = runpy.run_path(str(EXAMPLE))
    return weights(names["model"]), len(steps), names["loader"].epoch


def test_two_ranks_and_a_killed_run_reach_the_weights_of_one_process(tmp_path):
    store, checkpoint = tmp_path / "store", tmp_path / "run.pt"
    rows = [{"ids": ids} for ids in random_rows(range(3, 29))]
    sl.build(rows, store, ids="ids", special_ids=SPECIAL_IDS)
    ((expected, _, epochs),) = on_ranks(1, run_example, store, ["--accumulate=2"])
    assert epochs == 2
    unbroken = on_ranks(2, run_example, store, [])
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="SIGKILL"):
        on_ranks(2, run_example, store, ["--checkpoint", checkpoint], 8)
    saved = checkpoint.read_bytes()
    resumed = on_ranks(2, run_example, store, ["--checkpoint", checkpoint])
    checkpoint.write_bytes(saved)
    resumed += on_ranks(1, run_example, store, ["--checkpoint", checkpoint, "--accumulate=2"])

    assert [steps for _, steps, _ in unbroken + resumed] == [12, 12, 6, 6, 6]
    for found, _, _ in unbroken + resumed:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
