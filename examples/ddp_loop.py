"""A hand-written training loop on packed batches: exact on any number of ranks, and resumable.

python examples/ddp_loop.py --accumulate 2 --checkpoint run.pt
torchrun --nproc-per-node 2 examples/ddp_loop.py --checkpoint run.pt   # the same steps
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import seqloom as sl
from seqloom.hf import check_packing

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("store", nargs="?", help="by default, the bytes of text that Python ships")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--max-tokens", type=int, default=1024)
parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from if it exists")
parser.add_argument("--save-every", type=int, default=50)
arguments = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if "WORLD_SIZE" in os.environ and not dist.is_initialized():
    dist.init_process_group(dist.get_default_backend_for_device(device))

if arguments.store:
    store = sl.Store(arguments.store)
else:
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    rows = [{"ids": [*part.encode(), 256]} for part in paragraphs]
    store = sl.build(rows, ids="ids", special_ids={"end": 256})
loader = sl.Loader(
    store,
    sl.Causal(max_length=min(256, arguments.max_tokens)),
    max_tokens=arguments.max_tokens,
    pack=True,
    accumulate=arguments.accumulate,
    device=device,
)
rank, world_size = loader.ranks

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=store.facts.vocab_size or 257,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
)
model = LlamaForCausalLM(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

# A model that lets packed examples see each other trains without any error, so ask first.
# The batch comes from a copy of the loader, whose own position stays as it is.
check_packing(model, next(iter(loader.for_rank(0, 1))))

parts = {"model": model, "optimizer": optimizer, "loader": loader}
step = 0
if arguments.checkpoint and arguments.checkpoint.exists():
    saved = torch.load(arguments.checkpoint, map_location=device)
    step = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def save():
    """At a step's end every rank has the same state, so one saves it."""
    draft = arguments.checkpoint.with_suffix(".draft")
    torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, draft)
    draft.replace(arguments.checkpoint)


def endless():
    while True:
        yield from loader


batches = endless()
shared = DistributedDataParallel(model) if world_size > 1 else model
while step < arguments.steps:
    step_loss = torch.zeros((), device=device)
    for left in reversed(range(arguments.accumulate)):
        batch = next(batches)
        with shared.no_sync() if left and world_size > 1 else nullcontext():
            loss = shared(**batch).loss * batch.loss_weight
            loss.backward()
        step_loss += loss.detach() / world_size
    optimizer.step()
    optimizer.zero_grad()
    step += 1

    if step % arguments.save_every == 0 or step == arguments.steps:
        if world_size > 1:
            dist.all_reduce(step_loss)
        if rank == 0:
            if arguments.checkpoint:
                save()
            print(
                f"step {step}: loss {step_loss:.4f} over {batch.num_targets:,} tokens", flush=True
            )

if dist.is_initialized():
    dist.destroy_process_group()
