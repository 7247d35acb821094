"""A build deletes and replaces only what builds wrote."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

import seqloom as sl
from tests.store.making import ROLLOUT, files_of, id_rows, rollout_store, rows_of, write_jsonl

ROWS = id_rows(10)
DATED = "data-2024010112000000"  # named as a data folder is
HEX = "0123456789abcdef" * 2


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)


def contents(folder):
    return {file: file.read_bytes() for file in files_of(folder)}


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": "mine"},
        {"manifest.json": "{}"},
        {"manifest.json": ""},
        {"manifest.json": f'{{\n  "checksum": "{HEX}",\n  "name": "mine"\n}}'},
        {"build.lock": "mine"},
        {f"report.{HEX}.tmp": "mine"},
        {DATED: "mine"},
        {f"{DATED}/receipts/scan.pdf": "mine"},
        {f"{DATED}/a.arrow": "mine", "manifest.json": '{"name": "mine"}'},
        {f"{DATED}/readers.lock": "", "manifest.json": '{"audio": "a"}\n{"audio": "b"}\n'},
    ],
)
def test_what_is_no_store_is_never_replaced(tmp_path, files):
    put(tmp_path, files)
    before = contents(tmp_path)
    for path in (tmp_path, *before):
        with pytest.raises(sl.SeqloomError, match="another path"):
            sl.build(ROWS, path, overwrite=True, **ROLLOUT)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("being_read", [False, True])
def test_own_files_in_a_store_outlive_its_replacement(tmp_path, being_read):
    old = rollout_store(tmp_path, ROWS)
    path, data = old.path, old.manifest.data
    old = old if being_read else None
    names = ["notes.txt", "build.lock", f"a.bin.{HEX}.tmp", f"{DATED}/a.txt", f"{data}/notes.txt"]
    put(path, dict.fromkeys(names, "mine"))
    source = write_jsonl(path / data / "more.jsonl", ROWS[:3])
    sl.build(tmp_path / "rows.jsonl", path, **ROLLOUT)  # with a build.lock there, it clears up
    assert rows_of(sl.build(source, path, overwrite=True, **ROLLOUT)) == ROWS[:3]
    del old
    assert all((path / name).read_text() == "mine" for name in names)
    assert sorted(os.listdir(path / data)) == ["more.jsonl", "notes.txt"]


def test_replacing_a_store_that_links_to_anothers_data_spares_the_other(tmp_path):
    first, second = rollout_store(tmp_path, ROWS).path, tmp_path / "second"
    (data,) = first.glob("data-*")
    second.mkdir()
    shutil.copy(first / "manifest.json", second)
    (second / data.name).symlink_to(data)
    sl.build(ROWS[:2], second, overwrite=True, **ROLLOUT)
    assert not (second / data.name).is_symlink()
    sl.Store(first).verify()


def test_a_reader_keeps_its_rows_when_its_link_is_pointed_elsewhere(tmp_path):
    latest = tmp_path / "latest"
    latest.symlink_to(rollout_store(tmp_path, ROWS).path)
    store = sl.Store(latest)
    latest.unlink()
    latest.symlink_to(sl.build(ROWS[:2], tmp_path / "newer", **ROLLOUT).path)
    assert rows_of(store) == rows_of(pickle.loads(pickle.dumps(store))) == ROWS


def test_a_relative_path_means_what_it_did_at_the_call(tmp_path, monkeypatch):
    def rows():
        yield from ROWS
        os.chdir(tmp_path / "deep")

    (tmp_path / "deep" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/inner")
    monkeypatch.chdir(tmp_path)
    assert rows_of(sl.build(rows(), "link/../s", **ROLLOUT)) == ROWS
    assert (tmp_path / "deep" / "s" / "manifest.json").exists()


@pytest.mark.parametrize(
    ("path", "message"), [(Path("memory://bucket/s"), "not a Path"), ("x" * 300, "too long")]
)
def test_a_path_that_cannot_be_meant_is_refused(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    for use in (sl.Store, lambda path: sl.build(ROWS, path, **ROLLOUT)):
        with pytest.raises(sl.SeqloomError, match=message):
            use(path)
    assert not os.listdir()


def test_a_store_that_goes_while_it_is_open_is_named(tmp_path):
    store = rollout_store(tmp_path, ROWS)
    store.path.rename(tmp_path / "moved")
    with pytest.raises(sl.SeqloomError, match="moved or deleted"):
        store["input_ids"][0]


def test_a_url_with_real_folders_is_built_and_a_pattern_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLOOM_CACHE", str(tmp_path / "cache"))
    for rows in (ROWS, ROWS[:2]):
        assert rows_of(sl.build(rows, f"local://{tmp_path}/s1", overwrite=True, **ROLLOUT)) == rows
    assert len(list(tmp_path.glob("s1/data-*"))) == 1
    with pytest.raises(sl.SeqloomError, match="pattern"):
        sl.build(ROWS, f"local://{tmp_path}/s[1]", **ROLLOUT)
