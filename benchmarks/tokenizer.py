"""SentencePieceTokenizer beside AutoTokenizer on the folder that it saved.

`python -m benchmarks.tokenizer [MODEL...]` times models trained on the corpus, or the given ones.
"""

import argparse
import random
import tempfile
from functools import partial

import torch
from transformers import AutoTokenizer

from benchmarks.corpus import corpus_path, corpus_texts
from benchmarks.harness import CACHE, compare, print_setup
from seqloom import SentencePieceTokenizer

PADDED = {"padding": "max_length", "truncation": True, "max_length": 512, "return_tensors": "pt"}
RECIPES = {"unigram": "bert", "bpe": "llama"}
ROUNDS = 3


def trained(model_type):
    path = CACHE / f"sentencepiece-{model_type}" / "tokenizer.model"
    if not path.exists():
        options = {"model_type": model_type, "special_tokens": RECIPES[model_type]}
        tokenizer = SentencePieceTokenizer.train(corpus_path(), sample_bytes=8_000_000, **options)
        tokenizer.save_pretrained(path.parent)
    return path


def on_new_texts(tokenizer, batches, **options):
    """Give each call other texts, since the engine remembers the words that it has met."""
    remaining = iter(batches)
    return lambda: tokenizer(next(remaining), **options)


def same_pieces(results):
    """Allow what a unigram tie does to a few rows. `count_ties` says how often that is."""
    ours, theirs = (torch.as_tensor(batch.input_ids) for batch in results.values())
    return ours.shape == theirs.shape and (ours == theirs).all(dim=1).float().mean() > 0.97


def time_calls(name, tokenizers, kind, texts):
    batches = [texts[start : start + 1_000] for start in range(0, 1_000 * (ROUNDS + 1), 1_000)]
    compare(
        f"{name}: 1,000 {kind}, padded to 512, as tensors (target: 5x)",
        {key: on_new_texts(each, batches, **PADDED) for key, each in tokenizers.items()},
        agree=same_pieces,
        rounds=ROUNDS,
        round_seconds=0,
    )


def count_ties(tokenizers, kind, texts):
    ours, theirs = tokenizers.values()
    options = {"add_special_tokens": False, "split_special_tokens": True}
    expected = ours.processor.encode(texts)
    if ours(texts, **options).input_ids != expected:
        raise SystemExit("The ids are not sentencepiece's.")
    pairs = zip(theirs(texts, **options).input_ids, expected, strict=True)
    differing = [pair for pair in pairs if pair[0] != pair[1]]
    other = sum(ours.decode(found) != ours.decode(ids) for found, ids in differing)
    print(
        f"  AutoTokenizer's ids differ from sentencepiece's on {len(differing):,} of "
        f"{len(texts):,} {kind}; {other} of those decode to other text"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="SentencePiece .model files")
    models = {path: path for path in parser.parse_args().models}
    print_setup("transformers", "tokenizers", "sentencepiece")
    rows = corpus_texts()
    random.Random(0).shuffle(rows)
    paragraphs = [paragraph for row in rows[-600:] for paragraph in row.split("\n\n")]
    for name, path in (models or {kind: trained(kind) for kind in RECIPES}).items():
        ours = SentencePieceTokenizer(path)
        with tempfile.TemporaryDirectory() as folder:
            ours.save_pretrained(folder)
            tokenizers = {"seqloom": ours, "AutoTokenizer": AutoTokenizer.from_pretrained(folder)}
        time_calls(name, tokenizers, "rows", rows)
        time_calls(name, tokenizers, "paragraphs", paragraphs)
        count_ties(tokenizers, "paragraphs", paragraphs)
        sentence = "The class body is then executed in a new frame."
        compare(
            f"{name}: one sentence",
            {key: partial(each.encode, sentence) for key, each in tokenizers.items()},
            agree=lambda results: results["seqloom"] == results["AutoTokenizer"],
        )


if __name__ == "__main__":
    main()
