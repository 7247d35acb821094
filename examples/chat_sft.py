"""Fine-tune a model on chats, with the loss on the assistant's tokens only.

python examples/chat_sft.py                              # a tiny new model, on made-up chats
python examples/chat_sft.py chats.jsonl --pretrained     # SmolLM2 itself, on your chats
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import seqloom as sl

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source", nargs="?", help="chats in the messages or the ShareGPT layout")
parser.add_argument("--chat", help="their column, if not messages or conversations")
parser.add_argument("--chat-template", help="a Jinja file to use instead of the tokenizer's")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--pretrained", action="store_true", help="train its weights, not a tiny model")
parser.add_argument("--max-length", type=int, help="by default 2,048, or 128 for the made-up chats")
parser.add_argument("--steps", type=int, default=150)
arguments = parser.parse_args()


def made_up_chats():
    for animal, sound in [("cat", "Meow"), ("dog", "Woof"), ("cow", "Moo"), ("owl", "Hoot")] * 8:
        question = {"role": "user", "content": f"What does the {animal} say?"}
        yield {"messages": [question, {"role": "assistant", "content": f"{sound}!"}]}


def new_model(tokenizer):
    if arguments.pretrained:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32), 2e-5
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        eos_token_id=tokenizer.eos_token_id,
    )
    return AutoModelForCausalLM.from_config(config), 3e-3


def train(store):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, rate = new_model(store.tokenizer)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=rate)

    max_length = arguments.max_length or (2048 if arguments.source else 128)
    task = sl.Causal(max_length=max_length, overflow="drop")
    loader = sl.Loader(store, task, batch_size=1, pack=True, device=device)
    print(f"{loader.stats.examples:,} chats to train on, {loader.stats.dropped_rows:,} too long")
    for step, batch in enumerate(loader.take(arguments.steps)):
        if step == 0:
            targets = batch["labels"][batch["labels"] != -100]
            print(f"The first batch's targets: {store.tokenizer.decode(targets)!r:.300}")
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step == arguments.steps - 1:
            print(f"step {step:4}  loss {loss.item():.2f}")
    return model.eval()


def ask(model, tokenizer, question):
    chat = [{"role": "user", "content": question}]
    template = Path(arguments.chat_template).read_text() if arguments.chat_template else None
    prompt = tokenizer.apply_chat_template(
        chat, chat_template=template, add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    print(question, tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]))


try:
    source = arguments.source or made_up_chats()
    options = {"chat": arguments.chat, "chat_template": arguments.chat_template}
    store = sl.build(source, None, arguments.model, **options)
    ask(train(store), store.tokenizer, "What does the cow say?")
except sl.SeqloomError as error:
    raise SystemExit(error) from None
