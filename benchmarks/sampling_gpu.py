"""The sampler on a GPU, against transformers' chain (plain and compiled) and FlashInfer.

    python -m benchmarks.sampling_gpu

Each setting is checked, then timed from logits to tokens with device events. The L2 cache is
flushed before each call. Targets on an H100, with top-k and top-p: 10x transformers; 2x FlashInfer;
under 60 µs for 128 rows of 128,256 in bfloat16; under 25 µs for one row in a graph.
"""

import argparse
import itertools

import torch
import transformers
from triton.testing import do_bench

import seqloom as sl
from benchmarks.harness import print_setup

TEMPERATURE, HISTORY = 0.8, 256
SETTINGS = {
    "top-k + top-p": {"top_k": 50, "top_p": 0.9},
    "top-p": {"top_p": 0.9},
    "wide top-p": {"top_p": 0.999},
    "with a penalty": {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
}


def zipf_logits(rows, vocab, dtype, device):
    """Return shuffled logits whose probabilities fall with rank as a language model's do."""
    random = torch.Generator(device).manual_seed(0)
    ranks = torch.rand(rows, vocab, generator=random, device=device).argsort(1) + 1
    steepness = 1 + torch.rand(rows, 1, generator=random, device=device)
    return (15 - steepness * ranks.log()).to(dtype)


def transformers_probabilities(options, history):
    """Return the chain that `generate` runs, with its float32 copy."""
    chain = [transformers.TemperatureLogitsWarper(TEMPERATURE)]
    if penalty := options.get("repetition_penalty"):
        chain.insert(0, transformers.RepetitionPenaltyLogitsProcessor(penalty))
    if "top_k" in options:
        chain.append(transformers.TopKLogitsWarper(options["top_k"]))
    chain.append(transformers.TopPLogitsWarper(options["top_p"]))

    def probabilities(logits, dtype=torch.float32):
        scores = logits.to(dtype, copy=True)
        for step in chain:
            scores = step(history, scores)
        return scores.softmax(-1)

    return probabilities


def flashinfer_chain(options, history):
    """Return FlashInfer's route from logits to tokens, or None. It has no penalty of its own."""
    try:
        from flashinfer import sampling
    except ImportError:
        return None
    penalty = options.get("repetition_penalty")
    penalise = penalty and transformers.RepetitionPenaltyLogitsProcessor(penalty)

    def draw(logits):
        scores = penalise(history, logits.float()) if penalty else logits.float()
        probabilities = sampling.softmax(scores, temperature=TEMPERATURE)
        if "top_k" not in options:
            return sampling.top_p_sampling_from_probs(probabilities, options["top_p"])
        return sampling.top_k_top_p_sampling_from_probs(
            probabilities, options["top_k"], options["top_p"]
        )

    return draw


def check(options, logits, history):
    """Hold the kernels to transformers' distribution, and their draws to its running mass."""
    sampler, u = sl.Sampler(TEMPERATURE, **options), torch.linspace(0.01, 0.99, len(logits))
    ours = sampler.filter(logits, history=history).double().softmax(-1)
    penalise = transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
    penalised = penalise(history, logits.double()).float()  # rounded, it may tie with another
    nudges = torch.arange(logits.shape[1], device=logits.device, dtype=torch.float64) * 1e-13
    untied = penalised - nudges  # so that transformers prefers the lower id too
    distances = []
    for rounding in (-1e-5, 1e-5):  # among many rows, some nucleus ends right at top_p
        cuts = {**options, "top_p": options["top_p"] + rounding, "repetition_penalty": None}
        theirs = transformers_probabilities(cuts, history)(untied, torch.float64)
        distances.append((ours - theirs).abs().sum(1))
    tokens = sampler(logits, history=history, uniform=u)[:, None]
    ends, own = (shares.gather(1, tokens)[:, 0].cpu() for shares in (ours.cumsum(1), ours))
    drawn_right = (own > 0) & (ends - own - 1e-5 <= u) & (u <= ends + 1e-5)
    if not ((torch.minimum(*distances) < 1e-4).all() and drawn_right.all()):
        raise SystemExit(f"{options}: the results differ, so nothing was timed.")


def microseconds(run):
    return do_bench(run, warmup=10, rep=40, return_mode="median") * 1e3


def peer_cell(name, run, our_time):
    try:
        time = microseconds(run)
    except Exception as error:  # two peers build their kernels now, with tools that may be missing
        return f"{name} failed ({error!r:.80})"
    return f"{name} {time:,.1f} ({time / our_time:.1f}x)"


def in_a_graph(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def contenders(options, logits, compile_chain):
    """Check a setting. Return our calls by name, and then the peers'."""
    history = logits.topk(2 * HISTORY).indices[:, ::2].contiguous()
    probabilities = transformers_probabilities(options, history)
    check(options, logits, history)
    sampler = sl.Sampler(TEMPERATURE, **options, window=HISTORY, seed=0)
    sampler.reset(history)

    def chain(logits):
        return torch.multinomial(probabilities(logits), 1)

    torch.compiler.reset()
    compiled, flashinfer = torch.compile(chain, dynamic=False), flashinfer_chain(options, history)
    ours = {
        "seqloom": lambda: sampler(logits),
        "in a graph": in_a_graph(lambda: sampler(logits)),
        "one read": lambda: logits.amax(),
    }
    return ours, {
        "transformers": lambda: chain(logits),
        "compiled": (lambda: compiled(logits)) if compile_chain else None,
        "FlashInfer": (lambda: flashinfer(logits)) if flashinfer else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 128, 512])
    parser.add_argument("--vocab", type=int, nargs="+", default=[32_000, 128_256, 262_144])
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument(
        "--compile",
        choices=["none", "target", "all"],
        default="target",
        help="where to time torch.compile, which takes long for each shape (default: %(default)s, "
        "which is 128 rows of 128,256 in bfloat16)",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")

    print_setup("triton", "transformers", "flashinfer-python")
    print(f"{torch.cuda.get_device_name()}; µs a call, and each peer's multiple of seqloom's time")
    grid = itertools.product(SETTINGS, arguments.dtype, arguments.vocab, arguments.rows)
    for setting, dtype, vocab, rows in grid:
        logits = zipf_logits(rows, vocab, getattr(torch, dtype), "cuda")
        chosen = "target" if (rows, vocab, dtype) == (128, 128_256, "bfloat16") else "all"
        ours, peers = contenders(SETTINGS[setting], logits, arguments.compile in ("all", chosen))
        times = {name: microseconds(run) for name, run in ours.items()}
        cells = [f"{name} {time:,.1f}" for name, time in times.items()]
        cells += [peer_cell(name, run, times["seqloom"]) for name, run in peers.items() if run]
        print(f"{setting:15}{dtype:9}{rows:4} x {vocab:<8,}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
