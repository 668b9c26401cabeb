"""A bucket on Google Cloud Storage.

Arrow's GCS client is not used because it cuts an object with `Content-Encoding: gzip` short, overlooks folders that
have no marker, and starts a whole download for each ranged read.
"""

import http.client
import os
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

from bertscale.storage import retries
from bertscale.storage.bucket import PART_BYTES, Listing, OnProgress, StoredObject
from bertscale.storage.retries import Fault, StoreError

T = TypeVar("T")
_TIMEOUT = (retries.CONNECT_TIMEOUT, retries.READ_TIMEOUT)
_ONE_ATTEMPT: dict[str, Any] = {"timeout": _TIMEOUT, "retry": None}
_NETWORK_ERRORS = (
    ConnectionError,
    http.client.HTTPException,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.HTTPError,
    TransportError,
)


class GcsBucket:
    def __init__(self, name: str) -> None:
        self._name = name
        self._missing_credentials = ""
        self._bucket = self._patiently("reach", "", self._connect).bucket(name)

    def head(self, key: str) -> StoredObject:
        blob = self._bucket.blob(key)
        self._patiently("read", key, lambda: blob.reload(**_ONE_ATTEMPT))
        return _describe(blob)

    def has_prefix(self, prefix: str) -> bool:
        def send() -> bool:
            return any(self._bucket.list_blobs(prefix=prefix, max_results=1, **_ONE_ATTEMPT))

        return self._patiently("list", prefix, send)

    def list(self, prefix: str, recursive: bool) -> Listing:
        retry = self._retry("list", prefix)
        blobs = self._bucket.list_blobs(prefix=prefix, delimiter=None if recursive else "/", **retry)
        objects = [_describe(blob) for blob in blobs]
        return Listing(objects, sorted(blobs.prefixes))

    def read(self, key: str, start: int, end: int) -> bytes:
        """The client says that it accepts gzip, so GCS serves the stored bytes. `raw_download` leaves them so."""

        def send() -> bytes:
            blob = self._bucket.blob(key)
            return blob.download_as_bytes(start=start, end=end - 1, raw_download=True, checksum=None, **_ONE_ATTEMPT)

        return self._patiently("read", key, send)

    def put(self, key: str, data: pa.Buffer, only_if_absent: bool = False) -> None:
        generation = 0 if only_if_absent else None
        self._write(key, pa.BufferReader(data), if_generation_match=generation, **self._retry("write", key))

    def upload(self, key: str, file: pa.NativeFile, on_progress: OnProgress) -> None:
        self._write(key, file, **self._retry("write", key, before_each=on_progress))

    def delete(self, key: str) -> None:
        self._patiently("delete", key, lambda: self._bucket.delete_blob(key, **_ONE_ATTEMPT))

    def _write(self, key: str, file: pa.NativeFile, **options: Any) -> None:
        try:
            self._bucket.blob(key, chunk_size=PART_BYTES).upload_from_file(file, size=file.size(), **options)
        except DataCorruption as error:
            raise StoreError(f"Could not write gs://{self._name}/{key}: it was damaged on the way.") from error

    def _connect(self) -> Client:
        # The client would ask for the bucket's metadata in a thread of its own, only to label its traces.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        try:
            return Client(project=None)
        except DefaultCredentialsError as error:
            self._missing_credentials = str(error).rstrip(".")
            return Client.create_anonymous_client()

    def _retry(self, verb: str, key: str, before_each: OnProgress = lambda: None) -> dict[str, Any]:
        """Return the options by which a call that makes many requests repeats just the one that failed."""

        def decorate(send: Callable[[], T]) -> Callable[[], T]:
            def send_patiently() -> T:
                before_each()
                return self._patiently(verb, key, send)

            return send_patiently

        return {"timeout": _TIMEOUT, "retry": decorate}

    def _patiently(self, verb: str, key: str, send: Callable[[], T]) -> T:
        return retries.patiently(send, f"{verb} gs://{self._name}/{key}", self._diagnose)

    def _diagnose(self, error: Exception) -> Fault | None:
        if isinstance(error, GoogleAPICallError | InvalidResponse) and error.response is not None:
            status = error.response.status_code
            reason = f"{status} {_explanation(error.response)}"
            if status in (401, 403) and self._missing_credentials:
                reason += f". {self._missing_credentials}"
            return Fault(reason, status in retries.PASSING_STATUSES, status)
        if isinstance(error, _NETWORK_ERRORS):
            return Fault(str(error), "CERTIFICATE_VERIFY_FAILED" not in str(error))
        if isinstance(error, GoogleAuthError):
            return Fault(self._missing_credentials or str(error).rstrip("."), error.retryable)
        return None


def _describe(blob: Any) -> StoredObject:
    return StoredObject(blob.name, blob.size, blob.updated, is_gzip_encoded=blob.content_encoding == "gzip")


def _explanation(response: requests.Response) -> str:
    try:
        return str(response.json()["error"]["message"]).rstrip(".")
    except (ValueError, KeyError, TypeError):
        return str(response.reason)
