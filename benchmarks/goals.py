"""Goal-conditioned batches, beside a vectorised NumPy gather and one write of the same tensors."""

import argparse
import tempfile
import tracemalloc
from functools import partial
from itertools import cycle

import numpy as np

import seqloom as sl
from benchmarks.harness import compare, print_setup

BATCH, WINDOW, FRAME, STEPS = 256, 20, 51, 1000
TASK = sl.Goals(window=WINDOW, goal_token=1, mask_rate=0.5)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, nargs="+", default=[10, 10_000])


def first_examples(episodes):
    """Return the number of the first example of each goal step from 1 on."""
    offsets = np.maximum(np.minimum(np.arange(1, STEPS) + 1, TASK.horizon) - WINDOW, 0) + 1
    return np.append(0, (offsets * episodes).cumsum())


def gather(frames, firsts, examples, generator):
    """Return the batch of the examples with these numbers, as fast as NumPy alone can."""
    goal_step = firsts.searchsorted(examples, "right")
    offset, episode = np.divmod(examples - firsts[goal_step - 1], len(frames))
    step = goal_step - offset
    counts = np.minimum(goal_step + 1, WINDOW)[:, None]
    real = np.arange(WINDOW) < counts
    steps = np.minimum(step[:, None] + 1 - counts + np.arange(WINDOW), STEPS - 1)
    ids = frames.reshape(-1, FRAME).take(episode[:, None] * STEPS + steps, axis=0).astype(np.int64)
    ids[~real] = 0
    ids[(steps == goal_step[:, None]) & real, -1] = TASK.goal_token
    goal = frames[episode, goal_step].astype(np.int64)
    goal[:, -1] = TASK.goal_token
    hidden = generator.random((BATCH, FRAME - 2), np.float32).argpartition(24, axis=1)[:, :24]
    np.put_along_axis(goal, hidden + 1, TASK.mask_token, axis=1)
    return {
        "goal": goal,
        "input_ids": ids.reshape(BATCH, -1),
        "attention_mask": np.repeat(real.astype(np.int64), FRAME, axis=1),
        "discounts": (TASK.discount ** (goal_step[:, None] - steps) * real).astype(np.float32),
    }


def run(episodes, folder):
    generator = np.random.default_rng(0)
    frames = generator.integers(2, 60_000, (episodes, STEPS, FRAME), np.uint16)
    store = sl.build_episodes(frames, f"{folder}/{episodes}")
    fresh = partial(sl.Loader, store, TASK, batch_size=BATCH, drop_last=True)
    firsts, samples = first_examples(episodes), []
    for batch in fresh().take(500):
        step, goal_step = batch.extra["step"], batch.extra["goal_step"]
        samples.append(firsts[goal_step - 1] + (goal_step - step) * episodes + batch.rows)
    numbers, batches = cycle(samples), fresh().take(10**9)

    def agree(results):
        ours, theirs = results["seqloom"], results["NumPy gather"]
        hidden_alike = (ours["goal"] == 0).sum() == (theirs.pop("goal") == 0).sum()
        return hidden_alike and all(
            np.allclose(ours[name].numpy(), theirs[name]) for name in theirs
        )

    runs = {
        "seqloom": partial(next, batches),
        "NumPy gather": lambda: gather(frames, firsts, next(numbers), generator),
        "one write": partial(np.full, BATCH * ((2 * WINDOW + 1) * FRAME + WINDOW // 2), 1),
    }
    title = f"{episodes:,} episodes, {fresh().stats.examples:,} examples"
    compare(f"{title}: masked batches of {BATCH}", runs, agree=agree, round_seconds=0.1)
    runs = {"seqloom": lambda: next(iter(fresh()))}
    compare(
        f"{title}: to the first batch", runs, agree=lambda got: len(got["seqloom"].rows) == BATCH
    )
    tracemalloc.start()
    next(iter(fresh()))
    print(f"  peak memory, a batch included: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
    tracemalloc.stop()


if __name__ == "__main__":
    print_setup()
    with tempfile.TemporaryDirectory() as scratch:
        for count in parser.parse_args().episodes:
            run(count, scratch)
