"""Writes random data of many sizes and alignments to a remote file or disk, and reads it back, past every cache.

Usage: blocks.py REMOTE BACKING UNIT. BACKING is the server's own copy, which must agree too. Offsets and sizes are
multiples of UNIT. Prints how many bytes went each way.
"""

import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

PAGE = 4096
# On each side of what travels in the command itself, and of the lists that fit in a work request; and several requests.
SIZES = [1, 1000, PAGE, PAGE + 1, 4 * PAGE, 5 * PAGE, 8 * PAGE, 9 * PAGE, 31 * PAGE + 1, 260 * PAGE + 3]
# Where a buffer starts in its first page.
SKEWS = [0, 3 * 512, PAGE - 1]
AT_ONCE = 4


def scattered(size: int, skew: int) -> memoryview:
    """Pages are given out in the order in which they are touched."""
    memory = mmap.mmap(-1, skew + size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    pages = range(0, len(memory), PAGE)
    for page in random.sample(pages, len(pages)):
        memory[page] = 0
    return memoryview(memory)[skew:]


def round_trip(remote: int, offset: int, size: int, skew: int) -> bytes:
    data, sent, received = os.urandom(size), scattered(size, skew), scattered(size, skew)
    case = f"{size} bytes at {offset}, from {skew} bytes into a page"
    sent[:] = data
    if os.pwrite(remote, sent, offset) != size:
        sys.exit(f"a short write of {case}")
    if os.preadv(remote, [received], offset) != size or received.tobytes() != data:
        sys.exit(f"read wrong data for {case}")
    return data


def main() -> None:
    remote, backing = os.open(sys.argv[1], os.O_RDWR | os.O_DIRECT), os.open(sys.argv[2], os.O_RDONLY)
    unit, offset, trips = int(sys.argv[3]), 0, {}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for skew in (skew - skew % unit for skew in SKEWS):
            for size in (size + -size % unit for size in SIZES):
                trips[offset] = pool.submit(round_trip, remote, offset, size, skew)
                offset += size + unit
    written = {offset: trip.result() for offset, trip in trips.items()}
    os.posix_fadvise(backing, 0, 0, os.POSIX_FADV_DONTNEED)
    for offset, data in written.items():
        if os.pread(backing, len(data), offset) != data:
            sys.exit(f"the server has wrong data in the {len(data)} bytes at {offset}")
    print(sum(map(len, written.values())))


main()
