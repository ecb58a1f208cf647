"""Downloads, from a server on this machine."""

import gzip
import hashlib
import http.server
import random
import threading

import pytest

from symfx.data import SOURCES, DataError, default_folder, download, fetch

CONTENT = random.Random(0).randbytes(200_000)
FILE = gzip.compress(CONTENT)


class Handler(http.server.BaseHTTPRequestHandler):
    """Each request meets the next mishap of the server's script, or else succeeds."""

    def do_GET(self):
        wanted = self.headers["Range"]
        self.server.requests.append((self.path, wanted))
        step = self.server.script.pop(0) if self.server.script else None
        if isinstance(step, int):
            return self.send_error(step)
        start = int(wanted[6:-1]) if wanted and step != "no ranges" else 0
        body = step if isinstance(step, bytes) else FILE[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:30_000] if step in ("cut", "stall") else body)
        if step == "stall":
            self.rfile.read()  # until the client hangs up

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        mirrors, sums = (f"{server.url}/a/",), {"f.gz": hashlib.sha256(CONTENT).hexdigest()}
        monkeypatch.setitem(SOURCES, "toy", fetch.Source(mirrors, sums, "sha256", unpacked=True))
        monkeypatch.setattr(fetch, "PAUSES", (0, 0))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("SYMFX_DATA_DIR", str(tmp_path / "data"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_missing_or_wrong_files_are_fetched(server, tmp_path):
    folder = download("toy")
    assert folder == default_folder("toy") == tmp_path / "data" / "toy"
    (folder / "f.gz").write_bytes(gzip.compress(CONTENT, 0))  # another wrapper, the same content
    download("toy")
    assert server.requests == [("/a/f.gz", None)]
    (folder / "f.gz").write_bytes(FILE[:-9])
    download("toy", folder, f"{server.url}/b")
    assert server.requests[1:] == [("/b/f.gz", None)]
    assert [path.read_bytes() for path in folder.iterdir()] == [FILE]


@pytest.mark.parametrize(
    ("script", "resumed"),
    [
        ([503, 429], None),
        (["cut"] * 5, 150_000),
        (["cut", "no ranges"], 30_000),
        (["stall"], 30_000),
    ],
)
def test_mishaps_are_retried_from_where_they_struck(server, script, resumed, monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT", 1 if "stall" in script else 30)
    server.script = list(script)
    assert (download("toy") / "f.gz").read_bytes() == FILE
    assert server.requests[-1][1] == (resumed and f"bytes={resumed}-")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([404], "404"),
        ([500] * 3, "500"),
        ([b"<html>"], "wrong checksum"),
        ([FILE[:-9]], "damaged gzip"),
    ],
    ids=range(4),
)
def test_a_failure_leaves_nothing_behind(server, script, message, tmp_path):
    server.script = list(script)
    with pytest.raises(DataError, match=f"/a/f.gz.*{message}"):
        download("toy")
    assert len(server.requests) == len(script) and not list(tmp_path.iterdir())


def test_the_next_mirror_is_tried_and_sums_may_be_of_the_file_itself(server):
    mirrors = f"{server.url}/a", f"{server.url}/b"
    SOURCES["toy"] = fetch.Source(mirrors, {"f.gz": hashlib.md5(FILE).hexdigest()})
    server.script = [gzip.compress(CONTENT, 0)]
    assert (download("toy") / "f.gz").read_bytes() == FILE
    assert [path for path, _ in server.requests] == ["/a/f.gz", "/b/f.gz"]


def test_another_data_set_with_the_same_names_is_not_overwritten(server, monkeypatch):
    monkeypatch.setitem(SOURCES, "twin", SOURCES["toy"]._replace(sums={"f.gz": "0"}))
    with pytest.raises(DataError, match="is part of toy"):
        download("twin", download("toy"))


def test_bad_arguments_are_refused(server, tmp_path):
    (tmp_path / "file").touch()
    for arguments, message in [
        (("imagenet",), "choose from mnist"),
        (("toy", None, "somewhere"), "must start with http"),
        (("toy", tmp_path / "file" / "sub"), "cannot write to"),
    ]:
        with pytest.raises(DataError, match=message):
            download(*arguments)
    assert not server.requests
