"""Where each phase takes up each of its sets. It follows from the settings, so a checkpoint stores none of it."""

from collections import Counter

from bertscale.data.mixture import Cursor, MixtureOrder, MixtureStream, ShardSet, example_shares
from bertscale.data.order import CACHED_BLOCKS, ExampleStream
from bertscale.data.shards import OpenFiles
from bertscale.train.schedule import BatchSchedule

_MIN_CACHED_BLOCKS = 4  # of one set among many


class Streams:
    """Makes the stream of one phase after another. A set that an earlier phase read goes on where it stopped.

    A set is known by its shards, whatever its name. `restarts` is for a stored run with `SEPARATE_PHASES`, whose
    phases each start a new order until one has a mixture. Such a run is also from before orders had lanes.
    """

    def __init__(self, seed: int, restarts: bool = False) -> None:
        self._seed = seed
        self._phases = 0
        self._restarts = restarts
        self._has_lanes = not restarts
        self._open_files = OpenFiles()
        self._cursors: dict[tuple[str, int], Cursor] = {}

    def next_phase(self, sets: list[ShardSet], batches: BatchSchedule, steps: int) -> MixtureStream:
        self._restarts &= sets[0].name is None
        keys = _keys(sets)
        cursors = []
        for number, key in enumerate(keys):
            goes_on = key in self._cursors and not self._restarts
            cursors.append(self._cursors[key] if goes_on else Cursor(self._new_stream(sets, number), 0))

        order = MixtureOrder(example_shares(sets), batches.step_around)
        counts = order.counts_before(batches.examples_before(steps))
        for key, cursor, count in zip(keys, cursors, counts, strict=True):
            self._cursors[key] = Cursor(cursor.stream, cursor.start + count)
        self._phases += 1
        return MixtureStream(sets, cursors, order)

    def _new_stream(self, sets: list[ShardSet], number: int) -> ExampleStream:
        """The first set has the seed of `data=`, so a mixture of one set is the same run."""
        one = sets[number]
        seed = [self._seed, self._phases, number] if number else [self._seed, self._phases]
        cached_blocks = max(_MIN_CACHED_BLOCKS, CACHED_BLOCKS // len(sets))
        return ExampleStream(one.location, one.manifest.train, seed, self._open_files, cached_blocks, self._has_lanes)


def _keys(sets: list[ShardSet]) -> list[tuple[str, int]]:
    """Sets of one phase that hold the same shards are numbered, so that each has an order of its own."""
    seen: Counter[str] = Counter()
    keys = []
    for one in sets:
        keys.append((one.manifest.fingerprint, seen[one.manifest.fingerprint]))
        seen[one.manifest.fingerprint] += 1
    return keys
