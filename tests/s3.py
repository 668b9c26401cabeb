"""S3 on loopback. A test module gets the fixture with `from tests.s3 import s3_bucket  # noqa: F401`."""

import socket
import subprocess
import sys
import urllib.request

import pytest

from bertscale import storage
from tests.helpers import free_port, wait_for


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def s3_bucket(monkeypatch):
    """An empty bucket on a moto server, which this process and its children reach as s3://bucket."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    settings = {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
    for name, value in {**settings, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: is_listening(port), seconds=120)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()
            yield "s3://bucket"
        finally:
            server.kill()


def upload(folder, location):
    """Copy a local folder to `location`, and return that."""
    for name in storage.list_files(str(folder)):
        storage.write_bytes(f"{location}/{name}", (folder / name).read_bytes())
    return location
