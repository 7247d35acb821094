"""Tiny models and data, and a plain twin of training that runs each example alone."""

import numpy as np
import torch
import transformers as hf

import seqloom as sl
from tests.loading.stores import SPECIAL_IDS, random_rows

ROWS = 23
LEARNING_RATE = 0.5
IDS = {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 3}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

KINDS = {
    "llama": (sl.Causal("ids", max_length=32), {"pack": True, "batch_size": 1}),
    "gpt2": (sl.Causal("ids"), {"max_tokens": 48}),
    "bert": (sl.Masked("ids", rate=0.4), {"batch_size": 5}),
    "t5": (sl.Seq2Seq("ids", "target"), {"max_tokens": 80}),
}


def tiny_store():
    lengths = np.random.default_rng(0).integers(2, 20, (2, ROWS))
    pairs = zip(random_rows(lengths[0]), random_rows(lengths[1], seed=1), strict=True)
    rows = [{"ids": ids, "target": target, "row": row} for row, (ids, target) in enumerate(pairs)]
    return sl.build(rows, ids=["ids", "target"], keep=["row"], special_ids=SPECIAL_IDS)


def tiny_loader(kind, store=None, **options):
    task, batching = KINDS[kind]
    return sl.Loader(tiny_store() if store is None else store, task, **batching | options)


def tiny_model(kind, dropout=0.0, **changes):
    masked = kind.endswith(("bert", "berta"))
    auto = hf.AutoModelForMaskedLM if masked else hf.AutoModelForCausalLM
    options = IDS | SIZES | {"intermediate_size": 32}
    if kind == "t5":
        auto = hf.AutoModelForSeq2SeqLM
        options = IDS | {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        options["decoder_start_token_id"] = 3
    config = hf.AutoConfig.for_model(kind, **options | changes)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return auto.from_config(config)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def summed_loss(model, batch, smoothing=0.0):
    """Return the summed loss of a batch's examples, each run alone, and their count of targets."""
    total, count = 0, 0
    for index, (start, length) in enumerate(batch.spans.tolist()):
        ids = batch["input_ids"].flatten()[None, start : start + length]
        labels = batch["labels"].flatten()[start : start + length]
        if model.config.is_encoder_decoder:
            labels = batch["labels"][index][batch["labels"][index] >= 0]
            logits = model(input_ids=ids, labels=labels[None]).logits[0]
        elif model.can_generate():
            logits, labels = model(input_ids=ids).logits[0, :-1], labels[1:]
        else:
            logits = model(input_ids=ids).logits[0]
        total += torch.nn.functional.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=smoothing
        )
        count += int((labels >= 0).sum())
    return total, count


def plainly_trained(kind, epochs, step_size=2, smoothing=0.0, store=None):
    """Return the weights after SGD on the token mean of each `step_size` batches."""
    model, loader = tiny_model(kind), tiny_loader(kind, store)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for _ in range(epochs):
        batches = list(loader)
        for first in range(0, len(batches), step_size):
            step = [summed_loss(model, b, smoothing) for b in batches[first : first + step_size]]
            losses, counts = zip(*step, strict=True)
            (sum(losses) / sum(counts)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
