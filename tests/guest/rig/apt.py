"""Fetches and unpacks Debian packages with a private apt state, leaving the host's alone."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .host import RigError, output_of

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
MIRROR_VARIABLE = "BAREVERBS_GUEST_MIRROR"

# The host's configuration is kept for its proxies. Its hooks would touch the host's own cache.
OVERRIDES = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
APT::Update::Error-Mode "any";
APT::Install-Recommends "false";
Acquire::Retries "3";
Debug::NoLocking "true";
"""


def mirror() -> str:
    """The Debian mirror that the user named, or else the one that the host installs from."""
    if named := os.environ.get(MIRROR_VARIABLE):
        if not re.fullmatch(r"[a-z+]+:\S+", named):
            raise RigError(f"{MIRROR_VARIABLE} is {named!r}, which is not a URL")
        return named
    host = platform.freedesktop_os_release()
    if host["ID"] == "debian":
        query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
        codename = host.get("VERSION_CODENAME", "sid")
        # Other publishers reuse the plain codename, but not its updates suite.
        for suite in (f"{codename}-updates", codename, "stable", "testing", "unstable"):
            if found := output_of([*query, f"Release: {suite}", "Component: main"]).split():
                return found[0].decode()
    raise RigError(f"the host's apt sources name no Debian mirror; set {MIRROR_VARIABLE} to one")


class Apt:
    """An apt that knows only `suites`, and believes that nothing is installed."""

    def __init__(self, state: Path, suites: Iterable[str]) -> None:
        if not KEYRING.exists():
            raise RigError(f"{KEYRING} is missing; install the package debian-archive-keyring")
        self._archives = state / "cache/archives"
        for folder in (self._archives / "partial", state / "lists/partial", state / "empty"):
            folder.mkdir(parents=True)
        source = f"deb [arch=amd64 target=Packages signed-by={KEYRING}] {mirror()}"
        (state / "sources.list").write_text("".join(f"{source} {s} main\n" for s in suites))
        (state / "status").touch()
        (state / "apt.conf").write_text(OVERRIDES)
        folders = {
            "Etc::sourcelist": "sources.list",
            "Etc::sourceparts": "empty",
            "Etc::preferences": "status",
            "Etc::preferencesparts": "empty",
            "State": ".",
            "State::lists": "lists",
            "State::status": "status",
            "Cache": "cache",
        }
        self._options = ["-c", str(state / "apt.conf")]
        for key, name in folders.items():
            self._options += ["-o", f"Dir::{key}={state / name}"]
        self._get("update")

    def _get(self, *words: str) -> None:
        output_of(["apt-get", "-qq", *self._options, *words], cwd=self._archives)

    def fetch_with_dependencies(self, packages: Sequence[str]) -> None:
        self._get("install", "--yes", "--download-only", *packages)

    def fetch(self, packages: Sequence[str]) -> None:
        self._get("download", *packages)

    def dependencies(self, package: str) -> list[str]:
        """The packages that `package` names directly."""
        listing = output_of(["apt-cache", *self._options, "depends", package]).decode()
        return re.findall(r"Depends: ([^<\s]+)", listing)

    def unpack(self, root: Path) -> None:
        """Unpacks all that was fetched into one tree with a merged /usr."""
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        extract = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'

        def unpack_one(package: Path) -> None:
            output_of(["bash", "-o", "pipefail", "-c", extract, "unpack", package, root])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(unpack_one, self._archives.glob("*.deb")))
