"""From raw text to a small BERT that transformers' fill-mask pipeline loads.

python examples/bert_mlm.py                      # on text that Python ships
python examples/bert_mlm.py corpus.txt --split paragraph --steps 5000
"""

import argparse
from pydoc_data.topics import topics

import pyarrow as pa
import torch
from rich.progress import track
from transformers import BertConfig, BertForMaskedLM, get_linear_schedule_with_warmup, pipeline

import seqloom as sl

MAX_LENGTH = 64


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?", help="a file, folder or glob that seqloom.build reads")
    parser.add_argument("--text", help="the column of a table that holds the text")
    parser.add_argument("--split", default="line", help="a text file's rows: line, paragraph, file")
    parser.add_argument("--out", default="tiny-bert", help="the folder to save the checkpoint in")
    parser.add_argument("--vocab-size", type=int, default=4_000)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--whole-word", action="store_true", help="for text with spaces")
    parser.add_argument("--prompt", help="a text with one [MASK]; by default, from the corpus")
    return parser.parse_args()


def python_manual():
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return pa.table({"text": [part for part in paragraphs if part.strip().endswith(".")]})


def small_bert(tokenizer):
    config = BertConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        max_position_embeddings=MAX_LENGTH,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_hidden_layers=2,
        attention_probs_dropout_prob=0.0,
        hidden_dropout_prob=0.0,
    )
    return BertForMaskedLM(config)


def train(model, loader, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    losses = []
    for step, batch in enumerate(track(loader.take(steps), "Training", steps), 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % max(steps // 8, 1) == 0:
            print(f"step {step:>6}  loss {sum(losses) / len(losses):.3f}")
            losses.clear()


def masked_row(store, tokenizer):
    """Return the start of the longest row, with one token hidden."""
    (column,) = store.token_columns
    ids = store[column][int(store[column].lengths.argmax())][:20].tolist()
    ids[len(ids) // 2] = tokenizer.mask_token_id
    return tokenizer.decode(ids)


def main():
    arguments = parse_arguments()
    source = arguments.source or python_manual()
    reading = {"text": arguments.text, "split": arguments.split}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    tokenizer = sl.SentencePieceTokenizer.train(
        source, arguments.vocab_size, special_tokens="bert", **reading
    )
    tokenizer.model_max_length = MAX_LENGTH
    print(f"{len(tokenizer):,} ids, {tokenizer.report.characters_per_token:.1f} characters a token")

    store = sl.build(source, tokenizer=tokenizer, **reading)
    task = sl.Masked(max_length=MAX_LENGTH, whole_word=arguments.whole_word)
    loader = sl.Loader(store, task, max_tokens=1_024, device=device)
    model = small_bert(tokenizer).to(device)
    train(model, loader, arguments.steps)
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)

    prompt = arguments.prompt or masked_row(store, tokenizer)
    print(f"Saved in {arguments.out}. {prompt!r}")
    for guess in pipeline("fill-mask", arguments.out, device=device)(prompt):
        print(f"  {guess['score']:.3f}  {guess['token_str']!r}")


if __name__ == "__main__":
    try:
        main()
    except sl.SeqloomError as error:
        raise SystemExit(error) from None
