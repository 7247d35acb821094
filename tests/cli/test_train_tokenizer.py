import json

import pytest

from seqloom import SentencePieceTokenizer


@pytest.fixture
def corpus(prose, tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("\n\n".join(prose[:150]), encoding="utf-8")
    return path


def test_it_saves_what_the_library_trains_and_reports_on_it(run_cli, corpus, tmp_path):
    options = ["--vocab-size", 400, "--special-tokens", "bert", "--model-type", "bpe"]
    status, out, err = run_cli("train-tokenizer", corpus, tmp_path / "tok", *options, "--json")
    assert (status, err) == (0, "")
    expected = SentencePieceTokenizer.train(corpus, 400, special_tokens="bert", model_type="bpe")
    assert SentencePieceTokenizer.from_pretrained(tmp_path / "tok").vocab == expected.vocab
    assert json.loads(out)["tokens_per_word"] == expected.report.tokens_per_word


def test_it_takes_reading_options_and_says_when_the_corpus_is_small(run_cli, tmp_path):
    (tmp_path / "pairs").write_bytes("café;ignored\ncafé noir;ignored\n".encode("latin-1") * 9)
    reading = ["--format", "csv", "--delimiter", ";", "--encoding", "latin-1", "--names", "a,b"]
    folder = tmp_path / "tok"
    status, out, _ = run_cli("train-tokenizer", tmp_path / "pairs", folder, *reading, "--text", "a")
    assert status == 0
    for line in "too small for 32,000", "tokens per word", "unknown tokens":
        assert line in out
    vocab = SentencePieceTokenizer.from_pretrained(folder).vocab
    assert ("é" in vocab, "g" in vocab) == (True, False)


def test_it_replaces_a_tokenizer_only_on_request(run_cli, corpus, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    status, _, err = run_cli("train-tokenizer", corpus, tmp_path)
    assert (status, "--overwrite" in err) == (1, True)
    assert (tmp_path / "tokenizer.json").read_text() == "mine"
    assert run_cli("train-tokenizer", corpus, tmp_path, "--overwrite")[0] == 0
    assert SentencePieceTokenizer.saved_in(tmp_path)


def test_a_refusal_leaves_nothing_behind(run_cli, corpus, tmp_path):
    status, _, err = run_cli("train-tokenizer", corpus, corpus)
    assert (status, "is a file" in err) == (1, True)
    status, _, err = run_cli("train-tokenizer", tmp_path / "absent.txt", tmp_path / "tok")
    assert (status, "absent.txt" in err) == (1, True)
    assert not (tmp_path / "tok").exists()
