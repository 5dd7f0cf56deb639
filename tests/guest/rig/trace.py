"""Parts the command trace from the rest of what a server logs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import IO

TARGET = "nicsim::commands"


def environment() -> dict[str, str]:
    """The rig's own, with the trace added to whatever else the server is asked to log."""
    return {**os.environ, "BAREVERBS_LOG": f"{os.environ.get('BAREVERBS_LOG') or 'warn'},{TARGET}=trace"}


def _sort(descriptor: int, trace: IO[bytes]) -> None:
    with open(descriptor, "rb") as log:
        for line in log:
            command = line.removeprefix(f"TRACE {TARGET}: ".encode())
            sink = sys.stderr.buffer if command == line else trace
            sink.write(command)
            sink.flush()


@contextmanager
def into(trace: IO[bytes]) -> Iterator[IO[bytes]]:
    """A stream for a server's log. Its commands go to `trace`, and its other lines to stderr."""
    reading, writing = os.pipe()
    sorter = Thread(target=_sort, args=(reading, trace))
    sorter.start()
    try:
        with open(writing, "wb") as log:
            yield log
    finally:
        sorter.join()
