import gzip
import lzma
import os
import pickle

import pyarrow as pa
import pytest

from seqloom import SeqloomError
from seqloom.sources.blocks import MAX_ROW_BYTES
from seqloom.sources.source import ReadOptions, open_source
from tests.sources.reading import TEXT, TEXTS, as_file, read, read_parts

FORMATS = ["txt", "csv", "tsv", "json", "jsonl", "parquet", "feather", "arrow"]
PACKERS = {"gz": gzip.compress, "zst": pa.Codec("zstd").compress, "xz": lzma.compress}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_may_be_compressed(save, format, packing):
    data, pack = as_file(format), PACKERS[packing]
    path = save(f"a.{format}.{packing}".upper(), bytes(pack(data[:99])) + bytes(pack(data[99:])))
    result = read(path, part_bytes=500)
    assert (result["text"], result.parts) == (TEXTS, 1)
    assert result.source_bytes == path.stat().st_size


@pytest.mark.parametrize("format", ["txt", "csv", "tsv", "jsonl", "parquet", "feather"])
def test_parts_of_a_large_file_are_read_alone_in_any_order(save, format):
    path = save(f"a.{format}", as_file(format))
    parts = pickle.loads(pickle.dumps(list(open_source(path).parts({"text": TEXT}, 600))))
    results = [read_parts([part], ["text"]) for part in reversed(parts)][::-1]
    assert len(parts) >= 4
    assert [text for result in results for text in result["text"]] == TEXTS
    assert [place for result in results for place in result.places] == read(path).places
    assert sum(result.source_bytes for result in results) == path.stat().st_size


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.zst", "a.txt.xz", "a.parquet", "a.feather"])
def test_a_download_cut_short_is_refused_by_name(save, name):
    _, format, *packing = name.split(".")
    data = bytes(PACKERS[packing[0]](as_file(format))) if packing else as_file(format)
    with pytest.raises(SeqloomError, match=f"{name} cannot be read"):
        read(save(name, data[:-20]))


def test_folders_and_globs_are_sorted_and_hold_only_data(save, tmp_path):
    save("d [1]/b/c.jsonl", '{"Text": "3"}'), save("d [1]/a2.csv", "id,text\n0,2")
    save("d [1]/a1.csv", "text,id\n1,0"), save("d [1]/empty.csv", ""), save("d [1]/none.csv", "\n")
    for beside in ("README.md", ".git/x.txt", "_SUCCESS", "._a1.csv", "old.loom/manifest.json"):
        save(f"d [1]/{beside}", "not data")
    os.symlink(save("elsewhere/e.txt", "4").parent, tmp_path / "d [1]/linked")
    os.symlink(tmp_path / "d [1]", tmp_path / "d [1]/loop")
    result = read(tmp_path / "d [1]")
    assert (result["text"], result.parts) == (["1", "2", "3", "4"], 1)
    assert result.places[2] == f"{tmp_path}/d [1]/b/c.jsonl, line 1"
    assert read(f"{tmp_path}/d [1]/*.csv")["text"] == ["1", "2"]
    assert read([f"{tmp_path}/d*/b/**/*.jsonl", f"{tmp_path}/*/a[12].csv"])["text"] == [
        "3",
        "1",
        "2",
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("missing.txt", {}, "does not exist"),
        ("*.parquet", {}, "No file matches"),
        ("empty.txt", {}, "is empty"),
        ("blank.csv", {}, "has no rows"),
        ("a.dat", {}, "format="),
        ("a.xlsx", {}, "save it as CSV"),
        ("a.csv", {}, 'no one obvious column. Its columns are: "q", "a\\\\x1b"'),
        ("a.csv", {"split": "file"}, "split= applies to text files"),
        ("a.csv", {"format": "parquet"}, "cannot be read"),
        ("a.csv", {"format": "xml"}, "format must be one of"),
        ("a.csv", {"delimiter": "::"}, "one ASCII character"),
        ("a.csv", {"encoding": "hex"}, "must name a text encoding"),
        ("a.csv", {"names": "text"}, "must be a list"),
    ],
)
def test_refusals_name_the_way_out(save, tmp_path, name, options, message):
    save("empty.txt", ""), save("blank.csv", "\n,\n"), save("a.csv", "q,a\x1b\n1,2")
    save("a.dat", "x"), save("a.xlsx", "x")
    with pytest.raises(SeqloomError, match=message):
        read(tmp_path / name, **options)


def test_a_later_file_that_lacks_the_column_is_named(save):
    with pytest.raises(SeqloomError, match=r'b\.csv has no column "text"'):
        read([save("a.csv", "text\nx"), save("b.csv", "body\ny")])


@pytest.mark.parametrize("format", ["text", "csv", "jsonl"])
def test_a_row_past_the_limit_is_refused_with_its_line(save, format):
    pack = pa.Codec("zstd").compress
    start = '{"text": "a"}\n' if format == "jsonl" else "text\n"
    endless = bytes(pack(start.encode())) + bytes(pack(b"x" * (MAX_ROW_BYTES // 8))) * 1000
    with pytest.raises(SeqloomError, match="line 2: the row is longer than the limit of 128 MiB"):
        read(save("a.zst", endless), format=format)


def test_the_fingerprint_follows_contents_and_options(save):
    def fingerprint(content, **options):
        path = save("a.txt", content)
        os.utime(path, (0, 0))
        return open_source(path, ReadOptions(**options)).fingerprint()

    assert fingerprint("one") == fingerprint("one")
    assert len({fingerprint("one"), fingerprint("two"), fingerprint("one", split="file")}) == 3


def test_a_large_source_is_known_by_its_times(save, monkeypatch):
    monkeypatch.setattr("seqloom.sources.file_source._HASHED_BYTES", 0)
    path = save("a.txt", "one")
    before = open_source(path).fingerprint()
    assert open_source(path).fingerprint() == before
    os.utime(path, (1, 1))
    assert open_source(path).fingerprint() != before


def test_a_file_that_changes_under_its_parts_is_refused(save):
    parts = list(open_source(save("a.txt", "one\ntwo\n")).parts({"text": TEXT}, 4))
    save("a.txt", "one\n")
    with pytest.raises(SeqloomError, match="changed while"):
        read_parts(parts, ["text"])


@pytest.mark.parametrize("pattern", ["*", "**/*.jsonl"])
def test_a_glob_leaves_out_the_store_that_was_built_beside_its_files(save, pattern):
    save("a.loom/data-1/0.skipped.jsonl", '{"text": "no"}')
    assert read(save("a.jsonl", '{"text": "yes"}').parent / pattern)["text"] == ["yes"]
