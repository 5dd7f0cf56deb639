"""The rig's command line."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

from . import kernel

DEFAULT_TIMEOUT = 300


def _number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {lowest} to {highest}")
        return int(text)

    return parse


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
        return text

    return parse


def _existing(test: Callable[[Path], bool], kind: str) -> Callable[[str], Path]:
    def parse(text: str) -> Path:
        if not test(Path(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a {kind}")
        return Path(os.path.abspath(text))

    return parse


def _kernel(text: str) -> str | Path:
    if text in kernel.SUITES:
        return text
    return _existing(Path.is_dir, f"folder, nor one of {', '.join(kernel.SUITES)}")(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [OPTION...] [--] [PROGRAM [ARG...]]",
        description="Runs PROGRAM, or else a shell, in a guest with a simulated ConnectX.",
        epilog="The exit code is PROGRAM's, 124 after a timeout, or 125 if the rig itself fails.",
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument(
        "--setup", action="store_true", help="fill the cache, build bareverbs and print its path"
    )

    add = parser.add_argument_group("the device").add_argument
    add(
        "--nic",
        action="append",
        default=[],
        metavar="eth|ib|none[,OPTION...]",
        type=_matching(r"none|(eth|ib)(,.*)?", "eth, ib or none"),
        help="a function and its nicsim options; may be repeated (default: eth, or ib for mlx5)",
    )
    add(
        "--attach",
        action="append",
        default=[],
        metavar="SOCKET",
        type=_existing(Path.is_socket, "socket"),
        help="a function from a vfio-user server that is already running",
    )
    add(
        "--driver",
        choices=["vfio-pci", "mlx5", "none"],
        default="vfio-pci",
        help="what the guest binds the functions to; mlx5 is Linux's own driver (default: vfio-pci)",
    )
    add(
        "--bareverbs",
        metavar="FILE",
        type=_existing(Path.is_file, "file"),
        default=os.environ.get("BAREVERBS_GUEST_COMMAND") or None,
        help="the bareverbs command (default: $BAREVERBS_GUEST_COMMAND, or build it)",
    )
    add(
        "--nic-reports",
        metavar="FILE",
        type=Path,
        help="where the servers write what each reset found left behind",
    )
    add("--trace", metavar="FILE", type=Path, help="where to write each command that firmware answers")

    add = parser.add_argument_group("the guest").add_argument
    add(
        "--kernel",
        metavar="|".join([*kernel.SUITES, "FOLDER"]),
        type=_kernel,
        default=kernel.DEFAULT,
        help="one of Debian's, or yours as `make dir-pkg` leaves it (default: %(default)s)",
    )
    add(
        "--module",
        action="append",
        default=[],
        metavar="FILE",
        type=_existing(Path.is_file, "file"),
        help="your build of one of the kernel's modules, such as mlx5_ib.ko",
    )
    add(
        "--rdma-core",
        metavar="FOLDER",
        type=_existing(lambda build: (build / "lib/libibverbs.so.1").exists(), "build folder of rdma-core"),
        help="your in-place build of rdma-core, whose programs and libraries come before Debian's",
    )
    add("--cpus", metavar="N", type=_number(1, 64), default=1, help="(default: 1)")
    add("--memory", metavar="MIB", type=_number(256, 1 << 20), default=1024, help="(default: 1024)")
    add("--huge-pages", metavar="N", type=_number(0, 1 << 19), default=0, help="reserve N pages of 2 MiB")
    add(
        "--package",
        action="append",
        default=[],
        metavar="NAME",
        type=_matching(r"[a-z0-9][a-z0-9+.-]+", "a package name"),
        help="a Debian package to add",
    )
    add(
        "--host-port",
        action="append",
        default=[],
        metavar="PORT",
        type=_number(1, 65535),
        help="let the guest reach this TCP port of the host's loopback, as 10.0.2.100:PORT",
    )
    add(
        "--wire",
        nargs=2,
        metavar=("LOCAL", "PEER"),
        type=Path,
        help="an interface, wire0, whose frames are datagrams between two Unix sockets",
    )
    add("--cable", action="store_true", help="an interface, wire0, that is cabled to the first function")
    add("--kernel-log", metavar="FILE", type=Path, help="where to save the guest's kernel log")

    add = parser.add_argument_group("the program").add_argument
    add("--user", action="store_true", help="run as a user who is not root")
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        type=_matching(r"[A-Za-z_]\w*=.*", "NAME=VALUE"),
        help="an environment variable",
    )
    add(
        "--share",
        action="append",
        default=[],
        metavar="FOLDER",
        type=_existing(Path.is_dir, "folder"),
        help="a host folder that the guest may read and write, as it may the current one",
    )
    add(
        "--timeout",
        metavar="SECS",
        type=_number(0, 1 << 30),
        help=f"counted from boot; 0 for none (default: {DEFAULT_TIMEOUT}, and none for a shell)",
    )
    return parser


def parse() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if "none" in options.nic and len(options.nic) > 1:
        parser.error("--nic none cannot be combined with another --nic")
    if not options.nic and not options.attach:
        options.nic = ["ib" if options.driver == "mlx5" and not options.cable else "eth"]
    if options.driver == "mlx5" and any({"ib", "pf"} <= set(nic.split(",")) for nic in options.nic):
        parser.error("Linux's driver leaves an InfiniBand PF down; use a VF, or --driver none and modprobe")
    if options.cable and options.wire:
        parser.error("--cable and --wire both make wire0; give one of them")
    if options.cable and not (options.nic and options.nic[0].startswith("eth")):
        parser.error("--cable leads to the first function, which must be --nic eth")
    if options.trace and options.nic in ([], ["none"]):
        parser.error("--trace covers only the functions of --nic, and there is none")
    options.nic = [nic for nic in options.nic if nic != "none"]
    if not options.command and not options.setup and not os.isatty(0):
        parser.error("a shell needs a terminal; name a PROGRAM to run instead")
    if options.timeout is None and options.command:
        options.timeout = DEFAULT_TIMEOUT
    return options
