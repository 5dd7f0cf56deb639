"""The QEMU command line: a q35 machine with an IOMMU, under software emulation."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from .job import Job, Share
from .kernel import Kernel
from .userland import Userland

HOST_ADDRESS = "10.0.2.100"
WIRE_MAC = "52:54:00:00:00:01"

KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 log_buf_len=4M intel_iommu=on "
    "mitigations=off cryptomgr.notests tsc=reliable no_timer_check"
)

# QEMU drops the device for good after one reply that takes longer, and the host may be busy.
REPLY_TIMEOUT_MS = 60_000


def function_address(index: int) -> str:
    """Each function has a root port, and so a bus and an IOMMU group, to itself."""
    return f"0000:{index + 1:02x}:00.0"


def _escape(value: object) -> str:
    return str(value).replace(",", ",,")


def _export(tag: str, share: Share) -> list[str]:
    options = f"local,path={_escape(share.folder)},mount_tag={tag},security_model=none"
    return ["-virtfs", f"{options},multidevs=remap{'' if share.writable else ',readonly=on'}"]


@dataclass(frozen=True)
class Machine:
    userland: Userland
    kernel: Kernel
    cpus: int
    memory_mib: int
    function_sockets: list[Path]
    host_ports: list[int]
    wire: tuple[Path, Path] | None

    def _functions(self) -> list[str]:
        words = []
        for index, socket in enumerate(self.function_sockets):
            function = {
                "driver": "vfio-user-pci",
                "bus": f"port{index}",
                "socket": {"type": "unix", "path": str(socket)},
                "x-msg-timeout": REPLY_TIMEOUT_MS,
            }
            words += ["-device", f"pcie-root-port,id=port{index},chassis={index + 1}"]
            words += ["-device", json.dumps(function, ensure_ascii=False)]
        return words

    def _networks(self) -> list[str]:
        words = []
        if self.host_ports:
            # `restrict` keeps the guest from everything but the ports that were asked for.
            network = "user,id=host,restrict=on,ipv6=off"
            for port in self.host_ports:
                relay = shlex.join([str(self.userland.busybox), "nc", "127.0.0.1", str(port)])
                network += f",guestfwd=tcp:{HOST_ADDRESS}:{port}-cmd:{_escape(relay)}"
            words += ["-netdev", network, "-device", "virtio-net-pci,netdev=host,romfile="]
        if self.wire:
            local, peer = map(_escape, self.wire)
            ends = f"local.type=unix,local.path={local},remote.type=unix,remote.path={peer}"
            words += ["-netdev", f"dgram,id=wire,{ends}"]
            words += ["-device", f"virtio-net-pci,netdev=wire,mac={WIRE_MAC},romfile="]
        return words

    def command(self, job: Job, scratch: Path) -> list[str | Path]:
        """`scratch` holds `initrd`, `bin` and `results`, and receives `console`."""
        firmware = self.userland.root / "usr/share"
        memory = f"{self.memory_mib}M"
        words = self.userland.on_host("bin/qemu-system-x86_64")
        words += ["-L", firmware / "qemu", "-L", firmware / "seabios"]
        words += ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]
        words += ["-accel", "tcg", "-cpu", "max", "-smp", str(self.cpus), "-m", memory]
        words += ["-object", f"memory-backend-memfd,id=ram,size={memory},share=on"]
        words += ["-machine", "q35,memory-backend=ram,sata=off,smbus=off,i8042=off"]
        words += ["-device", "intel-iommu,intremap=on,caching-mode=on"]
        words += ["-kernel", self.kernel.image, "-initrd", scratch / "initrd"]
        words += ["-append", KERNEL_OPTIONS]
        words += ["-chardev", f"file,id=console,path={_escape(scratch / 'console')}"]
        words += ["-serial", "chardev:console"]
        if not job.command:
            words += ["-chardev", "stdio,id=shell,signal=off", "-serial", "chardev:shell"]
        words += self._functions() + self._networks()
        words += _export("userland", Share(self.userland.root, writable=False))
        words += _export("modules", Share(self.kernel.modules, writable=False))
        words += _export("bin", Share(scratch / "bin", writable=False))
        words += _export("results", Share(scratch / "results", writable=True))
        for index, share in enumerate(job.shares):
            words += _export(f"share{index}", share)
        return words
