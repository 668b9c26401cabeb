"""A real S3 server on loopback, SeaweedFS, behind a proxy that plays faults. tests/conftest.py loads the fixtures."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from bertscale import storage
from tests.faulty_server import Answer, FaultyServer
from tests.helpers import wait_for

KEY = "test"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class S3Proxy(FaultyServer):
    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        super().__init__()

    def answer(self, request):
        upstream = http.client.HTTPConnection("127.0.0.1", self.upstream_port, timeout=120)
        try:
            upstream.request(request.method, request.path, request.body, dict(request.headers))
            response = upstream.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return Answer(response.status, response.read(), headers)
        finally:
            upstream.close()

    def error(self, status):
        return error(status, {400: "ExpiredToken", 403: "AccessDenied", 503: "SlowDown"}[status])


def error(status, code):
    return Answer(status, f"<Error><Code>{code}</Code></Error>".encode())


def client(port):
    """Return a client that goes round both the proxy and the code under test."""
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY, "region_name": "us-east-1"}
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=Config(proxies={}), **keys)


def _free_ports(names):
    with ExitStack() as stack:
        sockets = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        return {name: held.getsockname()[1] for name, held in sockets.items()}


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    """The port of an S3 server. Its only buckets are `bucket` and `public`, which anybody may read."""
    weed = shutil.which("weed", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not weed:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("SeaweedFS is not installed: put `weed` on the path, as .ci/run does")
    folder = tmp_path_factory.mktemp("seaweedfs")
    owner = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": KEY}], "actions": ["Admin"]}
    anybody = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [owner, anybody]}))
    ports = _free_ports(f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc"))
    options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0}
    options |= {"dir": folder, "s3.config": folder / "s3.json", "volume.max": 100, "volume.minFreeSpace": 0}
    options |= {"master.raftHashicorp": "true", "master.electionTimeout": "1s"}
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env={"HOME": str(folder)}) as server,
    ):
        try:
            wait_for(lambda: is_listening(ports["s3.port"]) or server.poll() is not None, seconds=120)
            assert server.poll() is None, (folder / "log").read_text()
            for bucket in ("bucket", "public"):
                client(ports["s3.port"]).create_bucket(Bucket=bucket)
            client(ports["s3.port"]).put_object(Bucket="bucket", Key="first", Body=b"waits for the server's volumes")
            yield ports["s3.port"]
        finally:
            server.kill()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweed*-{port}.sock"):
                    leftover.unlink()


def point_at(server, monkeypatch, **variables):
    """Send this process and its children to `server` for S3, with no way to find the machine's own credentials."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"AWS_ENDPOINT_URL": server.url, "AWS_ENDPOINT_URL_S3": server.url, "no_proxy": "127.0.0.1"}
    settings |= {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull)
    for name, value in (settings | variables).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3_proxy(seaweedfs, monkeypatch):
    """The proxy through which this process and its children reach S3."""
    with S3Proxy(seaweedfs) as proxy:
        point_at(proxy, monkeypatch, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=KEY)
        yield proxy
    storage._connect.cache_clear()


@pytest.fixture
def s3_bucket(s3_proxy):
    """An empty folder on S3."""
    return f"s3://bucket/{uuid.uuid4().hex[:8]}"


def upload(folder, location):
    """Copy a local folder to `location`, and return that."""
    for name in storage.list_files(str(folder)):
        storage.upload(folder / name, f"{location}/{name}")
    return location
