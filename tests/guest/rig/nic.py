"""The simulated ConnectX: finds the `bareverbs` command, and runs its vfio-user server."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from . import trace
from .host import RigError, child

CHECKOUT = Path(__file__).resolve().parents[3]
START_SECONDS = 60


def build_bareverbs() -> Path:
    """Builds the checkout's own command, wherever cargo is set to put it."""
    build = ["cargo", "build", "--quiet", "--bin=bareverbs", "--message-format=json-render-diagnostics"]
    try:
        messages = subprocess.run(build, cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise RigError(f"cannot build bareverbs ({error}); name one with --bareverbs") from error
    built = [json.loads(line).get("executable") for line in messages.splitlines()]
    return Path(next(filter(None, built)))


@contextmanager
def serve(
    bareverbs: Path, nic: str, socket: Path, reports: IO[bytes], commands: IO[bytes] | None
) -> Iterator[None]:
    """Serves one function, described as `eth` or `ib` and then any nicsim options."""
    link_layer, _, options = nic.partition(",")
    command: list[str | Path] = [bareverbs, "sim", "serve", "--vfio-user", socket]
    command += ["--link-layer", link_layer, f"--options={options}"]
    with ExitStack() as stack:
        log = stack.enter_context(trace.into(commands)) if commands else None
        environment = trace.environment() if commands else None
        server = stack.enter_context(child(command, stdout=reports, stderr=log, env=environment))
        deadline = time.monotonic() + START_SECONDS
        while not socket.exists():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RigError(f"the server for --nic {nic} did not start")
            time.sleep(0.01)
        yield
        if server.poll() is not None:
            raise RigError(f"the server for --nic {nic} ended with status {server.returncode}")
