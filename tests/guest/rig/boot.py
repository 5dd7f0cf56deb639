"""One run of the guest: boots it, passes its output on, and collects its exit code."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from .host import RigError, child, note
from .job import Job, initrd
from .qemu import Machine

TIMED_OUT = 124
POLL_SECONDS = 0.05
CONSOLE_LINES = 40


def _pass_on(streams: list[tuple[IO[bytes], IO[bytes]]]) -> None:
    for source, sink in streams:
        sink.write(source.read())
        sink.flush()


def _last_words(scratch: Path) -> str:
    """The end of what QEMU and the guest's console said, without the kernel's stack trace."""
    logs = [scratch / "qemu.log", scratch / "console"]
    text = "".join(log.read_text(errors="replace") for log in logs if log.exists())
    lines = re.split(r".*Attempted to kill init", text)[0].splitlines()
    return "".join(f"\n  {line}" for line in lines[-CONSOLE_LINES:])


def run(machine: Machine, job: Job, scratch: Path, timeout: float | None) -> int:
    results = scratch / "results"
    results.mkdir()
    (scratch / "initrd").write_bytes(initrd(job, machine.userland, machine.kernel))
    with ExitStack() as stack:
        streams: list[tuple[IO[bytes], IO[bytes]]] = [
            (stack.enter_context((results / "stdout").open("w+b")), sys.stdout.buffer),
            (stack.enter_context((results / "stderr").open("w+b")), sys.stderr.buffer),
        ]
        qemu = stack.enter_context(
            child(
                machine.command(job, scratch),
                stdin=subprocess.DEVNULL if job.command else None,
                stderr=stack.enter_context((scratch / "qemu.log").open("wb")),
                env={**os.environ, "QEMU_MODULE_DIR": str(machine.userland.libraries / "qemu")},
            )
        )
        started = time.monotonic()
        while qemu.poll() is None:
            time.sleep(POLL_SECONDS)
            _pass_on(streams)
            if timeout and time.monotonic() - started > timeout:
                note(f"stopped after {timeout:g} s; --timeout allows more{_last_words(scratch)}")
                return TIMED_OUT
        _pass_on(streams)
    try:
        return int((results / "status").read_text())
    except (FileNotFoundError, ValueError):
        raise RigError(f"the guest stopped before its job ended{_last_words(scratch)}") from None


def kernel_log(scratch: Path) -> bytes:
    """The whole log, or from a guest that crashed or hung, what reached its console."""
    logs = [scratch / "results/kernel.log", scratch / "console"]
    return next((log.read_bytes() for log in logs if log.exists()), b"")
