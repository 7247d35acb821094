"""Sources at URLs, against servers that the tests start on loopback."""

import gzip
import os
import pickle
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import fsspec
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from seqloom import SeqloomError
from seqloom.sources.source import open_source
from tests.sources.reading import TEXT, TEXTS, as_file, read, read_parts


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


@pytest.fixture(scope="module")
def s3():
    """An S3 client. It answers the next downloads with the statuses put in `s3.failures`."""
    moto, failures = DomainDispatcherApplication(create_backend_app), []

    def application(request, respond):
        if failures and "HTTP_RANGE" in request:
            respond(failures.pop(), [])
            return [b""]
        return moto(request, respond)

    with serving(make_server("127.0.0.1", 0, application, threaded=True)) as endpoint:
        settings = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        defaults = {"s3": {"endpoint_url": endpoint, "key": "testing", "secret": "testing"}}
        with patch.dict(os.environ, settings), patch.dict(fsspec.config.conf, defaults):
            client = fsspec.filesystem("s3")
            client.mkdir("corpus")
            client.failures = failures
            yield client
            client.clear_instance_cache()


@pytest.fixture
def web(tmp_path):
    """A web server for `tmp_path` that sends only whole files."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as address:
        yield address


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "feather"])
def test_an_object_is_cut_into_parts_that_pickle(s3, format):
    s3.pipe(f"corpus/one.{format}", as_file(format))
    parts = list(open_source(f"s3://corpus/one.{format}").parts({"text": TEXT}, 2000))
    result = read_parts(pickle.loads(pickle.dumps(parts)), ["text"])
    assert result["text"] == TEXTS
    assert result.parts > 1
    assert result.places[-1].startswith(f"s3://corpus/one.{format}, ")


def test_prefixes_and_globs_list_objects_and_see_changes(s3):
    s3.pipe({"corpus/d/b.txt.gz": gzip.compress(b"two"), "corpus/d/a.txt": b"one"})
    s3.pipe("corpus/d/_SUCCESS", b"")
    for url in ("s3://corpus/d", "s3://corpus/d/", "s3://corpus/d/*.txt*"):
        assert read(url)["text"] == ["one", "two"]
    before = open_source("s3://corpus/d").fingerprint()
    assert before == open_source("s3://corpus/d").fingerprint() is not None
    fsspec.filesystem("s3", skip_instance_cache=True).pipe("corpus/d/a.txt", b"uno")
    assert open_source("s3://corpus/d").fingerprint() != before


def test_a_passing_failure_is_retried_and_a_lasting_one_is_named(s3):
    s3.pipe("corpus/flaky.txt", b"one")
    s3.failures[:] = ["503 Service Unavailable"]
    assert read("s3://corpus/flaky.txt")["text"] == ["one"]
    assert s3.failures == []
    s3.failures[:] = ["403 Forbidden"]
    with pytest.raises(SeqloomError, match=r"s3://corpus/flaky\.txt cannot be read"):
        read("s3://corpus/flaky.txt")
    with pytest.raises(SeqloomError, match=r"s3://corpus/absent\.txt does not exist"):
        read("s3://corpus/absent.txt")


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "feather", "arrow"])
def test_a_web_server_needs_no_ranges(web, save, format):
    save(f"a.{format}", as_file(format)), save(f"a.{format}.gz", gzip.compress(as_file(format)))
    for name in (f"a.{format}", f"a.{format}.gz"):
        assert read(f"{web}/{name}?download=true", part_bytes=2000)["text"] == TEXTS


def test_no_message_shows_a_password_or_signature(web, save):
    save("a.jsonl", '{"text": "a"}\nbroken')
    signed = web.replace("://", "://me:hush@") + "/{}?signature=hush"
    assert read(signed.format("a.jsonl")).bad[0].place == f"{web}/a.jsonl, line 2"
    with pytest.raises(SeqloomError, match="does not exist") as refusal:
        read(signed.format("absent.jsonl"))
    assert "hush" not in str(refusal.value)


def test_an_unknown_protocol_is_refused():
    with pytest.raises(SeqloomError, match="Protocol not known"):
        open_source("nowhere://a.txt")
