"""A two-level decoding loop, as a speech model with a residual codec runs it.

Each frame is 16 tokens. A large model gives the first, which is penalised over the first tokens of
recent frames: the sampler's own history. A small model gives the other 15 from a smaller
vocabulary, each penalised over the ones before it in this frame: a history that the caller keeps.
The two models here are random stand-ins; the loop is the part to copy.
"""

import argparse
import time

import numpy as np

import seqloom as sl

CODEBOOKS, FIRST_VOCAB, REST_VOCAB, WIDTH = 16, 3072, 2048, 32


class StandIn:
    """A random recurrent network: a token in, logits out."""

    def __init__(self, vocab, seed):
        random = np.random.default_rng(seed)
        self.embedding = random.standard_normal((FIRST_VOCAB, WIDTH), np.float32)
        self.head = random.standard_normal((vocab, WIDTH), np.float32) / 2
        self.state = np.zeros(WIDTH, np.float32)

    def __call__(self, token):
        self.state = np.tanh(self.state / 2 + self.embedding[token])
        return self.head @ self.state


def frames(sampler, talker, predictor, steps):
    frame = [0]
    for _ in range(steps):
        first = sampler(talker(frame[0]))
        rest = []
        while len(rest) < CODEBOOKS - 1:
            rest.append(sampler(predictor(rest[-1] if rest else first), history=rest))
        frame = [first, *rest]
        yield frame


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=250, help="how many frames to decode")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    sampler = sl.Sampler(0.9, top_k=50, repetition_penalty=1.05, window=64, seed=arguments.seed)
    talker, predictor = StandIn(FIRST_VOCAB, seed=1), StandIn(REST_VOCAB, seed=2)
    sl.Sampler()(np.zeros(2, np.float32))  # the first call loads or compiles the kernels

    start = time.perf_counter()
    decoded = list(frames(sampler, talker, predictor, arguments.steps))
    seconds = time.perf_counter() - start
    for frame in decoded[:5]:
        print(*(f"{token:4}" for token in frame))
    print(f"{len(decoded)} frames of {CODEBOOKS} tokens in {seconds:.3f} s, models included")


if __name__ == "__main__":
    main()
