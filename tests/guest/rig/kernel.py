"""The guest's kernel: one of Debian's, unpacked so that it boots quickly under emulation, or the user's."""

import gzip
import lzma
import struct
from dataclasses import dataclass
from pathlib import Path

from .apt import Apt
from .cache import cached
from .host import RigError, output_of
from .userland import BACKPORTS, SUITE, Userland

SUITES = {"6.12": SUITE, "5.10": "bullseye", "newest": BACKPORTS}
DEFAULT = "6.12"

# Enough to mount the host's folders, where the other modules are.
BOOT_MODULES = ["virtio_pci", "9pnet_virtio", "9p"]
# Unpacked beforehand, with what they depend on. The rest load too, only more slowly.
COMMON_MODULES = ["vfio-pci", "vfio_iommu_type1", "virtio_net", "mlx5_ib", "rdma_rxe", "rdma_ucm"]

# Raise this when `_build` changes, so that cached trees are made afresh.
REVISION = 1

XZ_MAGIC = b"\xfd7zXZ\0"


@dataclass(frozen=True)
class Kernel:
    image: Path
    modules: Path
    """Holds one folder, which is named after the release."""

    def load_order(self, names: list[str]) -> list[Path]:
        """The files of those `names` that are not built in, each after what it depends on."""
        (release,) = self.modules.iterdir()
        order: list[str] = []
        for line in (release / "modules.dep").read_text().splitlines():
            module, _, needs = line.partition(":")
            if Path(module).name.partition(".")[0] in names:
                order += [*reversed(needs.split()), module]
        return [release / module for module in dict.fromkeys(order)]


def unpacked(module: Path, userland: Userland) -> bytes:
    if module.suffix == ".zst":
        return output_of([*userland.on_host("bin/zstd"), "-dc", module])
    if module.suffix == ".gz":
        return gzip.decompress(module.read_bytes())
    return lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()


def _debian(root: Path) -> Kernel:
    return Kernel(root / "vmlinux", root / "usr/lib/modules")


def _own(root: Path) -> Kernel:
    releases = list(root.glob("lib/modules/*"))
    if len(releases) != 1:
        raise RigError(f"{root}/lib/modules must hold one release, and holds {len(releases)}")
    image, index = root / f"boot/vmlinuz-{releases[0].name}", releases[0] / "modules.dep"
    if not image.is_file():
        raise RigError(f"{image} is missing; `make dir-pkg` leaves a whole kernel in tar-install")
    if not index.is_file():
        raise RigError(f"{index} is missing; `depmod -b {root} {releases[0].name}` makes it")
    return Kernel(image, releases[0].parent.resolve())


def _decompress_image(packed: bytes, scratch: Path, userland: Userland) -> bytes:
    """The ELF file inside a bzImage, found by the fields of the x86 boot protocol."""
    setup_sectors = packed[0x1F1]
    offset, length = struct.unpack_from("<II", packed, 0x248)
    start = (setup_sectors + 1) * 512 + offset
    payload = packed[start : start + length - 4]  # The last four bytes give the unpacked size.
    if payload.startswith(XZ_MAGIC):
        return lzma.decompress(payload)
    (scratch / "payload").write_bytes(payload)
    return output_of([*userland.on_host("bin/zstd"), "-dc", scratch / "payload"])


def _build(root: Path, scratch: Path, suite: str, userland: Userland) -> None:
    apt = Apt(scratch / "apt", [suite])
    # Newer kernels come as several packages, all named after the release.
    (image,) = [name for name in apt.dependencies("linux-image-amd64") if "-image-" in name]
    release = image.removeprefix("linux-image-")
    apt.fetch([image, *(name for name in apt.dependencies(image) if name.endswith(release))])
    apt.unpack(root)

    kernel = _debian(root)
    packed = next(path for path in root.rglob("vmlinuz*") if not path.is_symlink())
    kernel.image.write_bytes(_decompress_image(packed.read_bytes(), scratch, userland))

    (scratch / "depmod").symlink_to(userland.root / "usr/bin/kmod")
    depmod = [*userland.on_host("bin/kmod")[:-1], scratch / "depmod", "-b", root, release]
    output_of(depmod)
    for module in kernel.load_order(BOOT_MODULES + COMMON_MODULES):
        if module.suffix == ".xz":
            module.with_suffix("").write_bytes(unpacked(module, userland))
            module.unlink()
    output_of(depmod)


def kernel(name: str | Path, userland: Userland) -> Kernel:
    if isinstance(name, Path):
        return _own(name)
    suite = SUITES[name]
    recipe = (REVISION, suite, BOOT_MODULES, COMMON_MODULES)
    return _debian(cached(f"linux-{name}", recipe, lambda tree, tmp: _build(tree, tmp, suite, userland)))
