"""The guest rig: a Debian guest under QEMU, with nicsim as its PCI device."""
