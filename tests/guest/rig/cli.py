"""Turns the command line into a machine and a job, and runs them."""

import os
import platform
import shutil
import signal
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from . import boot, nic
from .host import RigError, note
from .job import Job, Share, guest_path
from .kernel import kernel
from .options import parse
from .qemu import Machine, function_address
from .userland import userland

RIG_FAILED = 125


def _host_program(word: str) -> Path | None:
    """The host's file that `word` names, unless it means one of the guest's own programs."""
    path = Path(os.path.abspath(word))
    if "/" not in word or not path.is_file():
        return None
    return None if os.path.isabs(word) and guest_path(path) != path else path


def _job(options: Namespace, functions: list[str]) -> Job:
    command = list(options.command)
    shares = [Share(folder, writable=True) for folder in {Path.cwd(), *options.share}]
    environment = [] if command else [f"TERM={os.environ.get('TERM', 'vt100')}"]
    needed: list[Path] = []
    programs = []
    if options.rdma_core:
        # An in-place build finds its providers by the path at which it was built.
        build = options.rdma_core.resolve()
        needed.append(build)
        programs.append(build / "bin")
        environment.append(f"LD_LIBRARY_PATH={guest_path(build)}/lib")
    if command and (program := _host_program(command[0])):
        program = program.parent.resolve() / program.name
        command[0] = str(guest_path(program))
        needed += [program.parent, program.resolve().parent]
    for folder in needed:
        if not any(guest_path(folder).is_relative_to(guest_path(s.folder)) for s in shares):
            shares.append(Share(folder, writable=False))

    if functions:
        environment.append(f"BAREVERBS_DEVICE={functions[0]}")
    return Job(
        command=command,
        environment=environment + options.env,
        folder=Path.cwd(),
        shares=sorted(shares, key=lambda share: share.folder),  # Parents are mounted first.
        functions=functions,
        programs=programs,
        driver=options.driver,
        modules=options.module,
        as_user=options.user,
        huge_pages=options.huge_pages,
        host_network=bool(options.host_port),
        wire=bool(options.wire) or options.cable,
        cable=options.cable,
    )


def _nics(options: Namespace, cable: tuple[Path, Path] | None) -> list[str]:
    """The descriptions of `--nic`, with what the other options add to them."""
    nics: list[str] = list(options.nic)
    if cable:
        nics[0] += f",peer={cable[0]},unix={cable[1]}"
    if options.driver == "mlx5" and not os.environ.get("BAREVERBS_FABRIC"):
        # Every guest has the same IP addresses, so two on one fabric would answer for each other.
        own = f",fabric=guest-{os.getpid()}"
        nics = [n + own if n.startswith("eth") and ",fabric=" not in n else n for n in nics]
    return nics


def _create(stack: ExitStack, path: Path | None) -> IO[bytes]:
    return stack.enter_context(open(path or os.devnull, "wb"))


def _run(options: Namespace, stack: ExitStack) -> int:
    if platform.machine() != "x86_64":
        raise RigError(f"the rig needs an x86-64 host, and this one is {platform.machine()}")
    system = userland(options.package)
    linux = kernel(options.kernel, system)
    built = options.bareverbs or (nic.build_bareverbs() if options.nic else None)
    if options.setup:
        if built:
            print(built)
        return 0

    kernel_log, reports = _create(stack, options.kernel_log), _create(stack, options.nic_reports)
    commands = _create(stack, options.trace) if options.trace else None
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bareverbs-guest-")))
    (scratch / "bin").mkdir()
    (scratch / "bin").chmod(0o755)
    bareverbs = scratch / "bin/bareverbs"
    if built:
        # A copy, so that a rebuild cannot change it under the guest.
        shutil.copyfile(built, bareverbs)
        bareverbs.chmod(0o755)

    sockets = [scratch / f"nic{index}" for index in range(len(options.nic))]
    cable = (scratch / "cable-guest", scratch / "cable-nic") if options.cable else None
    for description, socket in zip(_nics(options, cable), sockets, strict=True):
        stack.enter_context(nic.serve(bareverbs, description, socket, reports, commands))
    machine = Machine(
        userland=system,
        kernel=linux,
        cpus=options.cpus,
        memory_mib=options.memory,
        function_sockets=sockets + options.attach,
        host_ports=sorted(set(options.host_port)),
        wire=cable or options.wire,
    )
    job = _job(options, [function_address(n) for n in range(len(machine.function_sockets))])
    try:
        return boot.run(machine, job, scratch, options.timeout)
    finally:
        kernel_log.write(boot.kernel_log(scratch))


def main() -> int:
    options = parse()
    for ending in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        with ExitStack() as stack:
            return _run(options, stack)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RigError, OSError) as error:
        note(str(error))
        return RIG_FAILED
