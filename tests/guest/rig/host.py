"""Starts programs on the host, and reports their failures."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

Command = Sequence[str | Path]

GRACE_SECONDS = 10


class RigError(Exception):
    """The rig failed, as opposed to the program that it was asked to run."""


def note(message: str) -> None:
    print(f"guest: {message}", file=sys.stderr, flush=True)


def output_of(command: Command, cwd: Path | None = None) -> bytes:
    """Runs a command to its end, and gives its standard output."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except FileNotFoundError as error:
        raise RigError(f"{command[0]} is needed, and is not installed") from error
    if done.returncode != 0:
        words = " ".join(map(str, command))
        raise RigError(f"`{words}` failed:\n{done.stderr.decode(errors='replace').rstrip()}")
    return done.stdout


@contextmanager
def child(
    command: Command,
    *,
    stdin: int | None = subprocess.DEVNULL,
    stdout: int | IO[bytes] | None = None,
    stderr: IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that ends with the block, or with the rig should that be killed."""
    tethered: Command = ["setpriv", "--pdeathsig", "TERM", "--", *command]
    with subprocess.Popen(tethered, stdin=stdin, stdout=stdout, stderr=stderr, env=env) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
