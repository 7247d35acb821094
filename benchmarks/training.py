"""Real tokens trained a second by a small Llama, and the share of the time spent waiting for data.

python -m benchmarks.training [--rows N] [--rounds N]

Every run is one `Trainer.train()` over the same rows of lognormal lengths. seqloom's budget is the
mean tokens of a default batch, so that the runs take about as many steps.
"""

import argparse
import tempfile
import time
from functools import partial

import datasets
import numpy as np
import torch
import transformers

import seqloom as sl
from benchmarks.harness import compare, print_setup

VOCABULARY, LONGEST, DEFAULT_BATCH = 2048, 1024, 8
TARGET_SPEEDUP, TARGET_WAIT = 1.5, 0.01
OURS, DEFAULT = "seqloom, budget batches", "Trainer, default batches"


def make_rows(count):
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(5, 0.9, count).astype(int).clip(2, LONGEST)
    return [generator.integers(1, VOCABULARY, length).tolist() for length in lengths]


def make_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def collate(items):
    """Pad as leanly as the stock Trainer can be fed, with no tokenizer in the way."""
    rows = [item["input_ids"] for item in items]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}


def train(make_trainer, folder, **options):
    """Train one epoch. Return its targets, token slots, steps, and the share of waiting."""
    args = transformers.TrainingArguments(
        folder, num_train_epochs=1, save_strategy="no", disable_tqdm=True, use_cpu=True, **options
    )
    trainer = make_trainer(make_model(), args)
    trainer.remove_callback(transformers.PrinterCallback)
    get_batch_samples, batches, waits = trainer.get_batch_samples, [], []

    def timed(*arguments):
        start = time.perf_counter()
        samples = get_batch_samples(*arguments)
        waits.append(time.perf_counter() - start)
        batches.extend(batch["labels"] for batch in samples[0])
        return samples

    trainer.get_batch_samples = timed
    seconds = trainer.train().metrics["train_runtime"]
    targets = sum(int((labels[:, 1:] >= 0).sum()) for labels in batches)
    return targets, sum(map(torch.numel, batches)), len(waits), sum(waits) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    print_setup("transformers", "accelerate")

    rows = make_rows(arguments.rows)
    tokens = sum(map(len, rows))
    store = sl.build([{"ids": row} for row in rows], ids="ids", special_ids={"pad": 0})
    dataset = datasets.Dataset.from_dict({"input_ids": rows}).with_format("torch")
    stock = partial(transformers.Trainer, train_dataset=dataset, data_collator=collate)

    def ours(model, args, **options):
        loader = sl.Loader(store, sl.Causal(max_length=LONGEST), **options)
        return sl.hf.Trainer(model, args, train_loader=loader)

    budget = DEFAULT_BATCH * tokens // len(rows)
    trainers = {
        OURS: (partial(ours, max_tokens=budget), {}),
        "seqloom, packed": (partial(ours, batch_size=2, pack=True), {}),
        DEFAULT: (stock, {}),
        "Trainer, group_by_length": (stock, {"train_sampling_strategy": "group_by_length"}),
    }
    results = {}

    def run(name, folder):
        make_trainer, options = trainers[name]
        results[name] = train(make_trainer, folder, **options)
        return results[name][0]

    with tempfile.TemporaryDirectory() as folder:
        seconds = compare(
            f"One epoch of {len(rows):,} rows, {tokens:,} tokens",
            {name: partial(run, name, folder) for name in trainers},
            agree=lambda targets: set(targets.values()) == {tokens - len(rows)},
            work=tokens,
            unit="tokens",
            rounds=arguments.rounds,
        )
    print()
    for name, (_, slots, steps, wait) in results.items():
        print(f"  {name:44}{steps:4} steps{1 - tokens / slots:8.1%} padding{wait:8.2%} waiting")
    print(f"\nSpeed-up {seconds[DEFAULT] / seconds[OURS]:.2f}x; the target is {TARGET_SPEEDUP}x.")
    print(f"Waiting {results[OURS][3]:.2%}; the target is under {TARGET_WAIT:.0%}.")


if __name__ == "__main__":
    main()
