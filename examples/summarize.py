"""Pre-train a long-input BART summariser from a CSV of sentence lists: one build, one Loader.

The file has no header. Each row is a document with some sentences replaced by <mask>, and those
sentences, both written as Python lists:

    "['It rained.', '<mask>', 'We stayed in.']","['The river rose.']"

    python examples/summarize.py                 # on a tiny file and tokenizer of its own
    python examples/summarize.py pairs.csv --tokenizer tokenizer.json --store pairs.loom
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import BartConfig, BartForConditionalGeneration

import seqloom as sl

MAX_SOURCE, MAX_TARGET = 4_096, 1_024


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?", help="a CSV file, or a folder or glob of them")
    parser.add_argument("--tokenizer", help="one with </s> and <unused0>, such as KoBART's")
    parser.add_argument("--store", help="where to keep the store; by default, in memory")
    parser.add_argument("--max-tokens", type=int, default=MAX_SOURCE + MAX_TARGET)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    if arguments.source and not arguments.tokenizer:
        parser.error("a file of your own needs --tokenizer")
    return arguments


def write_pairs(path):
    people = ["민수가", "지은이가", "할머니가", "선생님이"]
    places = ["시장", "학교", "공원", "도서관", "바다"]
    draw = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        for _ in range(2_000):
            person, visited = draw.choice(people), draw.sample(places, draw.randint(2, 5))
            sentences = [f"{person} {place}에 갔다." for place in visited]
            gap = draw.randrange(len(sentences))
            source = [*sentences[:gap], "<mask>", *sentences[gap + 1 :]]
            csv.writer(file).writerow([source, [sentences[gap]]])
    return path


def train_tokenizer(path):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = ["<s>", "</s>", "<pad>", "<unk>", "<unused0>"]
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=special, show_progress=False)
    tokenizer.train([str(path)], trainer)
    return tokenizer


def tiny_bart(facts):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    config = BartConfig(
        vocab_size=facts.vocab_size,
        pad_token_id=facts.pad,
        eos_token_id=facts.end,
        decoder_start_token_id=facts.end,
        max_position_embeddings=MAX_SOURCE,
        d_model=64,
        **{f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes},
    )
    return BartForConditionalGeneration(config)


def train(model, loader, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, batch in enumerate(loader.take(steps), 1):
        if step == 1:
            batch.show(examples=2)
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(steps // 6, 1) == 0:
            print(f"step {step:>6}  loss {loss.item():.3f}")


def main():
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as scratch:
        source = arguments.source or write_pairs(Path(scratch, "pairs.csv"))
        store = sl.build(
            source,
            arguments.store,
            arguments.tokenizer or train_tokenizer(source),
            names=["source", "target"],
            sentences={"source": "{} </s>", "target": "</s> {} </s>"},
            markers={"<mask>": "<unused0>"},
        )
    task = sl.Seq2Seq(
        "source", "target", MAX_SOURCE, MAX_TARGET, overflow="truncate", decoder_start="first"
    )
    loader = sl.Loader(store, task, max_tokens=arguments.max_tokens, device=device)

    stats = loader.stats
    print(f"{stats.examples:,} pairs in {stats.batches:,} batches, {stats.padding:.1%} padding")
    print(f"{stats.truncated_rows:,} pairs were cut, and lost {stats.lost_tokens:,} tokens")
    train(tiny_bart(store.facts).to(device), loader, arguments.steps)


if __name__ == "__main__":
    try:
        main()
    except sl.SeqloomError as error:
        raise SystemExit(error) from None
