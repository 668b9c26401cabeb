"""An emulator of the parts of Google Cloud Storage's JSON API that are used, with the habits that have cost data.

It has no folder markers, lists in short pages, answers an empty range with 416, and decompresses an object with
`Content-Encoding: gzip`, ignoring any range, for a client that does not accept gzip.
"""

import base64
import gzip
import json
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from bertscale import storage
from tests.faulty_server import Answer, FaultyServer

PAGE = 3
UPDATED = "2024-05-06T07:08:09.123Z"


class Stored(NamedTuple):
    data: bytes
    encoding: str | None = None


class GcsEmulator(FaultyServer):
    """Its one bucket is named `bucket`."""

    def __init__(self):
        self.objects = {}
        self._uploads = []
        super().__init__()

    def error(self, status):
        return _json({"error": {"code": status, "message": f"Emulated error {status}."}}, status)

    def answer(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        route = re.fullmatch(r"(/\w+)?/storage/v1/b/bucket/o(?:/(.+))?", url.path)
        if not route:
            return self.error(404)
        if route[1] == "/upload":
            return self._upload(request, query)
        if not route[2]:
            return self._list(query)
        name = unquote(route[2])
        if name not in self.objects:
            return self.error(404)
        if request.method == "DELETE":
            del self.objects[name]
            return Answer(204)
        return self._download(request, self.objects[name]) if query.get("alt") == "media" else _json(self._about(name))

    def _about(self, name):
        import google_crc32c

        data, encoding = self.objects[name]
        crc32c = base64.b64encode(google_crc32c.Checksum(data).digest()).decode()
        return {"name": name, "size": str(len(data)), "updated": UPDATED, "contentEncoding": encoding, "crc32c": crc32c}

    def _list(self, query):
        prefix = query.get("prefix", "")
        names = {name for name in list(self.objects) if name.startswith(prefix)}
        folders = set()
        if query.get("delimiter"):
            folders = {name[: name.index("/", len(prefix)) + 1] for name in names if "/" in name[len(prefix) :]}
            names = {name for name in names if "/" not in name[len(prefix) :]}
        entries = sorted(entry for entry in names | folders if entry > query.get("pageToken", ""))
        shown = entries[: min(PAGE, int(query.get("maxResults", PAGE)))]
        page = {"items": [self._about(name) for name in shown if name in names]}
        page["prefixes"] = [folder for folder in shown if folder in folders]
        if len(shown) < len(entries):
            page["nextPageToken"] = shown[-1]
        return _json(page)

    def _download(self, request, stored):
        if stored.encoding and "gzip" not in request.headers.get("Accept-Encoding", ""):
            return Answer(200, gzip.decompress(stored.data))
        headers = {"Content-Encoding": stored.encoding} if stored.encoding else {}
        if "Range" not in request.headers:
            return Answer(200, stored.data, headers)
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(-?\d+)", request.headers["Range"]).groups())
        part = stored.data[first : last + 1]
        if not part:
            return self.error(416)
        headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(stored.data)}"
        return Answer(206, part, headers)

    def _upload(self, request, query):
        if query["uploadType"] == "multipart":
            boundary = re.search('boundary="(.+)"', request.headers["Content-Type"])[1].encode()
            about, data = (part.split(b"\r\n\r\n", 1)[1][:-2] for part in request.body.split(b"--" + boundary)[1:3])
            return self._publish(json.loads(about)["name"], data)
        if request.method == "POST":
            self._uploads.append((json.loads(request.body)["name"], bytearray()))
            return Answer(200, headers={"Location": f"{self.url}{request.path}&upload_id={len(self._uploads) - 1}"})
        name, received = self._uploads[int(query["upload_id"])]
        first, total = map(int, re.fullmatch(r"bytes (\d+)-\d+/(\d+)", request.headers["Content-Range"]).groups())
        received[first:] = request.body
        if len(received) < total:
            return Answer(308, headers={"Range": f"bytes=0-{len(received) - 1}"})
        return self._publish(name, bytes(received))

    def _publish(self, name, data):
        self.objects[name] = Stored(data)
        return _json(self._about(name))


def _json(value, status=200):
    return Answer(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


@pytest.fixture
def gcs(monkeypatch):
    """The emulator that this process and its children reach as gs://bucket. Its client looks for no credentials."""
    with GcsEmulator() as emulator:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield emulator
    storage._connect.cache_clear()
