# shellcheck shell=bash
# In the guest: loading and unloading Linux's driver, and reading what the kernel made of it.
# shellcheck source=tests/guest/checks/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../guest/checks/lib.sh"

mapfile -t functions < <(lspci -D -d 15b3: | cut -d ' ' -f 1)

ports_are_active() { (($(ibv_devinfo 2>&1 | grep -c PORT_ACTIVE) == ${#functions[@]})); }

load() {
    modprobe -a mlx5_ib ib_uverbs
    await ports_are_active
}

unload() {
    rmmod mlx5_ib mlx5_core
    [[ -z $(ls /sys/class/infiniband) ]] || fail "a device has outlived its driver"
}

# Only at the very end, so that no load finds a function that a reset has cleaned for it.
reset_functions() {
    for function in "${functions[@]}"; do echo 1 >"/sys/bus/pci/devices/$function/reset"; done
}

# no_complaints EXPECTED: the kernel has logged no warning or error of RDMA, but for any that match EXPECTED.
no_complaints() {
    local complaints
    says "$(dmesg)" "mlx5_core ${functions[0]}: firmware version"
    complaints=$(dmesg --level emerg,alert,crit,err,warn | grep -iE 'mlx5|infiniband|\bib_|rdma' |
        grep -Ev "${1:-^$}") || true
    [[ -z $complaints ]] || fail "the kernel complained: $complaints"
}
