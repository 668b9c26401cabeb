"""Fetching blocks from a bucket several at a time. S3 serves 5,500 requests a second, and a GPU takes 78 blocks."""

import threading
from collections import OrderedDict

from bertscale.data.examples import Examples
from bertscale.data.shards import ShardReader

_REQUEST_BYTES = 672 << 10
_REQUEST_BLOCKS = 24
_WASTE = 0.5  # of the bytes that are used


class ReadAhead:
    """Fetches a block with its neighbours, and holds them until they are used, or pushed out beyond `capacity` bytes.

    The neighbours may be for other ranks, and bytes may be billed. So it fetches single blocks while the bytes that it
    has fetched and not used exceed `capacity` and a share `_WASTE` of the others.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._allowance: float = capacity
        self._held: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._held_bytes = 0
        self._lock = threading.Lock()  # it guards the fields above
        self._fetching = [threading.Lock() for _ in range(61)]  # threads that need the same neighbours wait for one

    def block(self, reader: ShardReader, index: int) -> Examples:
        count = min(_REQUEST_BLOCKS, max(1, _REQUEST_BYTES // reader.bytes_per_block))
        first = index - index % count
        with self._fetching[hash((reader.name, first)) % len(self._fetching)]:
            data = self._take(reader, index)
            if not data:
                neighbours = range(first, min(first + count, reader.num_blocks))
                fetched = reader.fetch(neighbours if self._allowance > 0 else range(index, index + 1))
                data = fetched.pop(index)
                self._hold(reader, fetched)
        return reader.parse(index, data)

    def _take(self, reader: ShardReader, index: int) -> bytes:
        """Return the block if it is held, and otherwise no bytes."""
        with self._lock:
            data = self._held.pop((reader.name, index), b"")
            self._held_bytes -= len(data)
            self._allowance = min(self._allowance + len(data) + _WASTE * reader.bytes_per_block, self._capacity)
            return data

    def _hold(self, reader: ShardReader, fetched: dict[int, bytes]) -> None:
        with self._lock:
            for index, data in fetched.items():
                self._held_bytes += len(data) - len(self._held.pop((reader.name, index), b""))
                self._held[reader.name, index] = data
                self._allowance -= len(data)
            while self._held_bytes > self._capacity:
                self._held_bytes -= len(self._held.popitem(last=False)[1])
