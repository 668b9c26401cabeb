"""A bucket on S3, or on any store that speaks its protocol.

Arrow's S3 client is not used because it cannot abort an upload, which it publishes as far as it got, and has no
conditional write.
"""

import math
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import boto3
import pyarrow as pa
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from bertscale.errors import UserError
from bertscale.storage import retries
from bertscale.storage.bucket import PART_BYTES, PARTS_AT_ONCE, Listing, OnProgress, StoredObject
from bertscale.storage.retries import Fault, StoreError

T = TypeVar("T")
_Parts = list[dict[str, Any]]
_MAX_PARTS = 10_000
_CONNECTIONS = 64
# S3 sends the first two with 400 and 409, and can send the others with 200, when it completes an upload.
_PASSING_CODES = {"RequestTimeout", "ConditionalRequestConflict", "InternalError", "SlowDown"}
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
)


class S3Bucket:
    def __init__(self, name: str) -> None:
        self._name = name
        self._max_attempts = _max_attempts()
        self._is_anonymous = False
        self._client = self._patiently("reach", "", self._connect)

    def head(self, key: str) -> StoredObject:
        answer = self._request("read", self._client.head_object, Key=key)
        return StoredObject(key, answer["ContentLength"], answer["LastModified"])

    def has_prefix(self, prefix: str) -> bool:
        return any(page.get("Contents") for page in self._pages(Prefix=prefix, MaxKeys=1))

    def list(self, prefix: str, recursive: bool) -> Listing:
        listing = Listing([], [])
        one_level = {} if recursive else {"Delimiter": "/"}
        for page in self._pages(Prefix=prefix, **one_level):
            for entry in page.get("Contents", []):
                listing.objects.append(StoredObject(entry["Key"], entry["Size"], entry["LastModified"]))
            listing.folders.extend(entry["Prefix"] for entry in page.get("CommonPrefixes", []))
        return listing

    def read(self, key: str, start: int, end: int) -> bytes:
        def send() -> bytes:
            answer = self._client.get_object(Bucket=self._name, Key=key, Range=f"bytes={start}-{end - 1}")
            return bytes(answer["Body"].read())

        return self._patiently("read", key, send)

    def put(self, key: str, data: pa.Buffer, only_if_absent: bool = False) -> None:
        condition = {"IfNoneMatch": "*"} if only_if_absent else {}

        def send() -> None:
            self._client.put_object(Bucket=self._name, Key=key, Body=pa.BufferReader(data), **condition)

        self._patiently("write", key, send)

    def upload(self, key: str, file: pa.NativeFile, on_progress: OnProgress) -> None:
        mark = {"upload": uuid.uuid4().hex}
        upload_id = self._request("write", self._client.create_multipart_upload, Key=key, Metadata=mark)["UploadId"]
        upload = {"Key": key, "UploadId": upload_id}
        try:
            parts = self._upload_parts(upload, file, on_progress)
            self._complete(upload, parts, mark)
        except BaseException:
            with suppress(exceptions.BotoCoreError, exceptions.ClientError):
                self._client.abort_multipart_upload(Bucket=self._name, **upload)
            raise

    def delete(self, key: str) -> None:
        self._request("delete", self._client.delete_object, Key=key)

    def _pages(self, **parameters: Any) -> Iterator[dict[str, Any]]:
        """A page can be empty though more follow, as in a versioned bucket where much was deleted."""
        while True:
            page = self._request("list", self._client.list_objects_v2, **parameters)
            yield page
            if not page["IsTruncated"]:
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def _upload_parts(self, upload: dict[str, str], file: pa.NativeFile, on_progress: OnProgress) -> _Parts:
        part_bytes = max(PART_BYTES, math.ceil(file.size() / _MAX_PARTS))

        def upload_part(index: int) -> dict[str, Any]:
            data = file.read_at(part_bytes, index * part_bytes)
            answer = self._request("write", self._client.upload_part, PartNumber=index + 1, Body=data, **upload)
            return {"PartNumber": index + 1, "ETag": answer["ETag"]}

        parts = []
        with retries.thread_pool(PARTS_AT_ONCE, "upload") as pool:
            for part in pool.map(upload_part, range(math.ceil(file.size() / part_bytes))):
                on_progress()
                parts.append(part)
        return parts

    def _complete(self, upload: dict[str, str], parts: _Parts, mark: dict[str, str]) -> None:
        try:
            self._request("write", self._client.complete_multipart_upload, MultipartUpload={"Parts": parts}, **upload)
        except StoreError as error:
            if error.status != 404:
                raise
            # The upload is unknown if an attempt whose answer was lost has completed it.
            if self._request("write", self._client.head_object, Key=upload["Key"])["Metadata"] != mark:
                raise

    def _connect(self) -> Any:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        self._is_anonymous = session.get_credentials() is None
        config = Config(
            signature_version=UNSIGNED if self._is_anonymous else None,
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=retries.CONNECT_TIMEOUT,
            read_timeout=retries.READ_TIMEOUT,
            max_pool_connections=_CONNECTIONS,
            # Many other stores refuse the checksums that AWS has added to the protocol.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            return session.client("s3", config=config)
        except ValueError as error:
            raise UserError(f"Could not reach s3://{self._name}: {error}. Check AWS_ENDPOINT_URL.") from error

    def _request(self, verb: str, operation: Callable[..., Any], **parameters: Any) -> Any:
        key = parameters.get("Key") or parameters["Prefix"]
        return self._patiently(verb, key, lambda: operation(Bucket=self._name, **parameters))

    def _patiently(self, verb: str, key: str, send: Callable[[], T]) -> T:
        return retries.patiently(send, f"{verb} s3://{self._name}/{key}", self._diagnose, self._max_attempts)

    def _diagnose(self, error: Exception) -> Fault | None:
        if isinstance(error, exceptions.ClientError):
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            details = error.response.get("Error", {})
            code = details.get("Code", "")
            words = dict.fromkeys(filter(None, [str(status), code, details.get("Message")]))
            reason = " ".join(words).rstrip(".")
            if status == 403 and self._is_anonymous:
                reason += ". No AWS credentials were found"
            return Fault(reason, status in retries.PASSING_STATUSES or code in _PASSING_CODES, status)
        if isinstance(error, exceptions.BotoCoreError):
            may_pass = isinstance(error, _NETWORK_ERRORS) and "CERTIFICATE_VERIFY_FAILED" not in str(error)
            return Fault(" ".join(str(error).split()).rstrip("."), may_pass)
        return None


def _max_attempts() -> int | None:
    value = os.environ.get("AWS_MAX_ATTEMPTS")
    if value is None:
        return None
    if not value.isdecimal() or int(value) < 1:
        raise UserError(f"AWS_MAX_ATTEMPTS={value} should be a whole number, 1 or more.")
    return int(value)
