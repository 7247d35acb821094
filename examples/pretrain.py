"""Train a tokenizer and a tiny Llama on a text, then sample from it.

python examples/pretrain.py                       # on text that Python ships
python examples/pretrain.py book.txt --split file # on prose, as one long row
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.progress import Progress
from transformers import LlamaConfig, LlamaForCausalLM, get_linear_schedule_with_warmup

import seqloom as sl

CONTEXT, WARM_UP = 128, 40

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source", nargs="?", help="any file that seqloom.build reads")
parser.add_argument("--text", help="its column, if it has several")
parser.add_argument("--split", default="line", choices=["line", "paragraph", "file"])
parser.add_argument("--vocab-size", type=int, default=2000, help="Chinese and Japanese need more")
parser.add_argument("--steps", type=int, default=800)
arguments = parser.parse_args()

source = arguments.source or [{"text": text} for text in dict.fromkeys(topics.values())]
reading = {"text": arguments.text, "split": arguments.split}


def train(store):
    tokenizer = store.tokenizer
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=3,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    schedule = get_linear_schedule_with_warmup(optimizer, WARM_UP, arguments.steps)

    loader = sl.Loader(store, sl.Causal(max_length=CONTEXT), batch_size=8, pack=True)
    stats = loader.stats
    print(f"{stats.tokens:,} tokens in {stats.batches} batches, {stats.padding:.1%} padding")
    batches = loader.take(arguments.steps)
    with Progress() as bar:
        for step, batch in enumerate(bar.track(batches, arguments.steps, description="Training")):
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % 100 == 0 or step == arguments.steps - 1:
                print(f"step {step:4}  loss {loss.item():.2f}")
    return model.eval()


@torch.no_grad()
def sample(model, tokenizer):
    sampler = sl.Sampler(temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.1, seed=0)
    ids = [tokenizer.bos_token_id]
    while len(ids) < CONTEXT:
        ids.append(sampler(model(torch.tensor([ids])).logits[0, -1]))
    return tokenizer.decode(ids, skip_special_tokens=True)


try:
    tokenizer = sl.SentencePieceTokenizer.train(source, vocab_size=arguments.vocab_size, **reading)
    with tempfile.TemporaryDirectory() as folder:
        store = sl.build(source, Path(folder, "corpus.loom"), tokenizer, **reading)
        print("\n" + sample(train(store), tokenizer))
except sl.SeqloomError as error:
    raise SystemExit(error) from None
