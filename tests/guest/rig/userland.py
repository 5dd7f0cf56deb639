"""The tree of Debian packages that is both the guest's /usr and the home of the host's QEMU."""

import gzip
import os
from dataclasses import dataclass
from pathlib import Path

from .apt import Apt
from .cache import cached
from .host import output_of

SUITE = "trixie"
BACKPORTS = f"{SUITE}-backports"
PREVIOUS_SUITE = "bookworm"

# vfio-user-pci needs QEMU 10.1, which is newer than the suite's own.
EMULATOR = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"]
BASE = ["bash", "busybox-static", "coreutils", "grep", "sed", "util-linux", "libc-bin", "zstd"]
TOOLS = ["kmod", "iproute2", "ethtool", "iputils-ping", "pciutils", "strace", "valgrind"]
RDMA = ["ibverbs-providers", "ibverbs-utils", "rdmacm-utils", "perftest"]
# rdma-core's VFIO tests parse a cut-off event, which scapy refuses from version 2.6 on.
RDMA_TESTS = ["python3-pyverbs", f"python3-scapy/{PREVIOUS_SUITE}"]
PACKAGES = [f"{name}/{BACKPORTS}" for name in EMULATOR] + BASE + TOOLS + RDMA + RDMA_TESTS

# Raise this when `_build` changes, so that cached trees are made afresh.
REVISION = 1

# The guest's user shares the host user's id, and so may write the same shared files.
USER_ID = os.getuid() or 1000


@dataclass(frozen=True)
class Userland:
    root: Path

    @property
    def libraries(self) -> Path:
        return self.root / "usr/lib/x86_64-linux-gnu"

    @property
    def busybox(self) -> Path:
        return self.root / "usr/bin/busybox"

    def on_host(self, program: str) -> list[str | Path]:
        """The words that run one of the tree's programs on the host, with the tree's libraries."""
        loader = self.libraries / "ld-linux-x86-64.so.2"
        return [loader, "--library-path", self.libraries, self.root / "usr" / program]


def _build(root: Path, scratch: Path, packages: list[str]) -> None:
    apt = Apt(scratch / "apt", [SUITE, BACKPORTS, PREVIOUS_SUITE])
    apt.fetch_with_dependencies(packages)
    apt.unpack(root)

    # What the packages' own scripts would have done.
    (root / "etc/passwd").write_text(
        f"root:x:0:0::/root:/bin/bash\nuser:x:{USER_ID}:{USER_ID}::/home/user:/bin/bash\n"
    )
    (root / "etc/group").write_text(f"root:x:0:\nuser:x:{USER_ID}:\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost guest\n10.0.2.100 host\n")
    if not (shell := root / "usr/bin/sh").exists():
        shell.symlink_to("bash")
    (root / "usr/lib/modules").mkdir(exist_ok=True)

    rdma_tests = root / "usr/share/doc/rdma-core/tests"
    for packed in rdma_tests.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()

    # Compiling Python under emulation would cost every run many seconds.
    sources = [*root.glob("usr/lib/python3*"), rdma_tests]
    python = Userland(root).on_host("bin/python3")
    skipped = r"/scapy/(contrib|modules|tools)/"
    output_of([*python, "-I", "-m", "compileall", "-q", "-x", skipped, *sources])


def userland(extra_packages: list[str]) -> Userland:
    packages = PACKAGES + sorted(set(extra_packages))
    recipe = (REVISION, USER_ID, packages)
    return Userland(cached("userland", recipe, lambda tree, tmp: _build(tree, tmp, packages)))
