"""Learn to reach goals in a grid world from nothing but random walks.

Every frame that a walk came to is taken as a goal that it reached. A tiny transformer learns the
actions that led there, weighted by how near the goal was. It is then sent to cells that were never
a goal in training.

    python examples/reach_goals.py
"""

import argparse
import itertools

import numpy as np
import torch
from rich.progress import track
from torch import nn

import seqloom as sl

SIZE, WINDOW, PATIENCE = 7, 3, 15  # cells a side; frames that the model sees; moves to reach a goal
MOVES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])

# A frame is three tokens: x, y and the action taken there. Actions are the ids below GOAL.
FRAME, GOAL, FIRST_X, FIRST_Y, VOCAB = 3, 4, 5, 5 + SIZE, 5 + 2 * SIZE
UNSEEN = np.array([(x, (3 * x + 1) % SIZE) for x in range(SIZE)])


def frames_of(cells, actions):
    return np.column_stack(
        [np.add(cells, (FIRST_X, FIRST_Y)), np.broadcast_to(actions, len(cells))]
    )


def moved(cells, actions):
    return (cells + MOVES[actions]).clip(0, SIZE - 1)


def random_walks(random, agents=2_000, steps=40):
    """Return frames of shape (agents, steps, FRAME)."""
    cells, frames = random.integers(SIZE, size=(agents, 2)), []
    for actions in random.integers(len(MOVES), size=(steps, agents)):
        frames.append(frames_of(cells, actions))
        cells = moved(cells, actions)
    return np.stack(frames, axis=1)


class Policy(nn.Module):
    """A causal transformer over a window's tokens, each of which is told the goal."""

    def __init__(self, width=48):
        super().__init__()
        self.tokens, self.goals = nn.Embedding(VOCAB, width), nn.EmbeddingBag(VOCAB, width)
        self.positions = nn.Parameter(torch.zeros(WINDOW * FRAME, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, len(MOVES))

    def forward(self, goal, input_ids):
        """Return the logits of each frame's action, read at the token before it."""
        length = input_ids.shape[1]
        states = self.tokens(input_ids) + self.positions[:length] + self.goals(goal)[:, None]
        states = self.layers(states, nn.Transformer.generate_square_subsequent_mask(length))
        return self.head(states[:, FRAME - 2 :: FRAME])


def train(policy, loader, steps):
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    unseen = torch.from_numpy(frames_of(UNSEEN, GOAL))
    for batch in track(loader.take(steps), "Training", steps):
        logits = policy(batch["goal"], batch["input_ids"])
        actions = batch["input_ids"][:, FRAME - 1 :: FRAME]
        # The goal's own frame holds GOAL in place of an action, and padding's discount is 0.
        losses = nn.functional.cross_entropy(
            logits.mT, actions, ignore_index=GOAL, reduction="none"
        )
        held_out = (batch["goal"][:, None] == unseen).all(2).any(1, keepdim=True)
        weights = batch["discounts"] * (actions != GOAL) * ~held_out
        ((losses * weights).sum() / weights.sum()).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def success_rate(policy, sampler):
    """Return the share of agents, one from each other cell to each unseen goal, that get there."""
    trips = itertools.product(np.ndindex(SIZE, SIZE), map(tuple, UNSEEN))
    cells, goals = np.array([trip for trip in trips if trip[0] != trip[1]]).swapaxes(0, 1)
    goal = torch.from_numpy(frames_of(goals, GOAL))
    window, reached = goal[:, :0], np.zeros(len(goals), bool)
    for _ in range(PATIENCE):
        frame = torch.from_numpy(frames_of(cells, 0))  # its action is drawn next
        window = torch.cat([window, frame], dim=1)[:, -WINDOW * FRAME :]
        window[:, -1] = actions = sampler(policy(goal, window)[:, -1])
        cells = moved(cells, actions.numpy())
        reached |= (cells == goals).all(axis=1)
    return reached.mean()


def random_policy(goal, input_ids):
    return torch.zeros(len(goal), 1, len(MOVES))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)

    store = sl.build_episodes(random_walks(np.random.default_rng(arguments.seed)))
    task = sl.Goals(window=WINDOW, horizon=12, discount=0.9, goal_token=GOAL)
    loader = sl.Loader(store, task, batch_size=256, seed=arguments.seed)
    print(f"{len(store):,} random walks give {loader.stats.examples:,} examples, none stored.")

    policy = Policy()
    train(policy, loader, arguments.steps)
    print(f"Unseen goals reached within {PATIENCE} moves:")
    for name, actor in (("trained", policy), ("random", random_policy)):
        sampler = sl.Sampler(temperature=0.2, seed=arguments.seed)
        print(f"  {name:8}{success_rate(actor, sampler):4.0%}")


if __name__ == "__main__":
    main()
