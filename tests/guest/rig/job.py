"""What the guest is to do, and the initial RAM disk that tells it."""

import os
import shlex
import stat
from dataclasses import dataclass
from pathlib import Path

from .kernel import BOOT_MODULES, Kernel, unpacked
from .userland import USER_ID, Userland

GUEST_SCRIPTS = Path(__file__).parent.parent / "boot"

# The guest needs its own copy of these, so a host folder inside one appears under /host.
SYSTEM_FOLDERS = {"bin", "dev", "etc", "lib", "lib64", "proc", "rig", "sbin", "sys", "usr"}


def guest_path(path: Path) -> Path:
    """Where the guest sees a shared absolute path of the host's."""
    if len(path.parts) == 1 or path.parts[1] in SYSTEM_FOLDERS:
        return Path("/host", *path.parts[1:])
    return path


@dataclass(frozen=True)
class Share:
    folder: Path
    writable: bool


@dataclass(frozen=True)
class Job:
    command: list[str]
    """Empty for an interactive shell."""
    environment: list[str]
    folder: Path
    shares: list[Share]
    functions: list[str]
    programs: list[Path]
    """Folders that come first on PATH."""
    driver: str
    modules: list[Path]
    """The user's own, which stand in for the kernel's of the same names."""
    as_user: bool
    huge_pages: int
    host_network: bool
    wire: bool
    cable: bool
    """The wire leads to the first function."""

    def settings(self) -> bytes:
        """Shell assignments for boot/job. Every value is quoted, so it stays text."""
        lists = {
            "command": self.command,
            "environment": self.environment,
            "shares": [str(guest_path(share.folder)) for share in self.shares],
            "functions": self.functions,
        }
        values = {
            "folder": guest_path(self.folder),
            "own_programs": "".join(f"{guest_path(folder)}:" for folder in self.programs),
            "driver": self.driver,
            "user_id": USER_ID if self.as_user else 0,
            "huge_pages": self.huge_pages,
            "host_network": int(self.host_network),
            "wire": int(self.wire),
            "cable": int(self.cable),
        }
        lines = [f"{name}=({shlex.join(words)})" for name, words in lists.items()]
        lines += [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
        return os.fsencode("\n".join(lines))


def _cpio_entry(name: str, mode: int, data: bytes = b"") -> bytes:
    """One member of a "newc" archive, owned by root."""
    fields = [0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(os.fsencode(name)) + 1, 0]
    header = os.fsencode("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0")
    return b"".join(part + bytes(-len(part) % 4) for part in (header, data))


def _name(module: Path) -> str:
    return module.name.partition(".")[0]


def initrd(job: Job, userland: Userland, kernel: Kernel) -> bytes:
    files = {
        "init": (GUEST_SCRIPTS / "init").read_bytes(),
        "rig/job": (GUEST_SCRIPTS / "job").read_bytes(),
        "rig/settings": job.settings(),
        "rig/busybox": userland.busybox.read_bytes(),
    }
    for tool in (GUEST_SCRIPTS / "tools").iterdir():
        files[f"rig/tools/{tool.name}"] = tool.read_bytes()
    for position, module in enumerate(kernel.load_order(BOOT_MODULES)):
        files[f"rig/{position:02}-{_name(module)}.ko"] = unpacked(module, userland)
    for module in job.modules:
        files[f"rig/own/{_name(module)}"] = unpacked(module, userland)
    entries = [_cpio_entry(folder, stat.S_IFDIR | 0o755) for folder in ("rig", "rig/own", "rig/tools")]
    entries += [_cpio_entry(name, stat.S_IFREG | 0o755, data) for name, data in files.items()]
    return b"".join([*entries, _cpio_entry("TRAILER!!!", 0)])
