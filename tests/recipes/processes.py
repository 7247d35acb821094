"""Runs a function in real processes, joined by gloo on loopback.

They fork from a server that has made the slow imports once, and they keep the frameworks' global
state out of the test process.
"""

import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 300


def on_ranks(world_size, function, *arguments):
    """Return what `function(*arguments)` gives on each rank."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.recipes.preload"])
    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.start_processes(
            _run,
            (world_size, folder, function, arguments),
            nprocs=world_size,
            join=False,
            start_method="forkserver",
        )
        for _ in range(world_size):  # each wait ends when a process does
            if ranks.join(TIMEOUT_SECONDS):
                results = sorted(Path(folder).glob("*.pt"))
                return [torch.load(path, weights_only=False) for path in results]
        for process in ranks.processes:
            process.kill()
        raise TimeoutError(f"{function.__name__} hangs")


def _run(rank, world_size, folder, function, arguments):
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    os.chdir(folder)
    if world_size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
        # The ranks meet through a file, so this port is never opened.
        os.environ.update(
            LOCAL_WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
        )
        meeting = Path(folder, "meeting").as_uri()
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=world_size)
    torch.save(function(*arguments), f"{rank}.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
