"""Thread pools for work that releases the GIL."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

MAX_THREADS = 8  # For NumPy and image decoding, where more threads only contend for the GIL.


def get_usable_cpu_count() -> int:
    """Return the CPU count under both the affinity mask and a container's quota, which the mask does not reflect."""
    cpu_count = os.process_cpu_count() or 1
    return min(cpu_count, read_cpu_quota(Path("/sys/fs/cgroup")) or cpu_count)


def read_cpu_quota(cgroup: Path) -> int | None:
    """Return the quota in CPUs from the cgroup v2 or v1 directory `cgroup`, or None if there is none."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, buffer_size: int
) -> Generator[R]:
    """Yield `function(item)` in order, computing at most `buffer_size` results ahead of the consumer."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(thread_count, "detgate") as executor:
        yield from executor.map(function, items, buffersize=buffer_size)


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T], *, enabled: bool = True) -> list[R]:
    if len(items) < 2 or not enabled:
        return list(map(function, items))
    return list(prefetch_map(function, items, min(get_usable_cpu_count(), MAX_THREADS), len(items)))
