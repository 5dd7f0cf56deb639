# shellcheck shell=bash
# The rig's interfaces, nicN and wire0: their addresses, VLANs and counters.

is_function() { [[ $1 == nic* ]]; }

# Quicker than `on`, for programs that do not look for the interface in /sys.
inside() { nsenter "--net=/run/netns/$1" "${@:2}"; }

# address INTERFACE 4|6 [VLAN]
address() {
    local host=100
    ! is_function "$1" || host=$((${1#nic} + 1))
    if (($2 == 4)); then echo "10.0.${3:-0}.$host"; else echo "fd00${3:+:$3}::$host"; fi
}

mac_of() { on "$1" cat "/sys/class/net/$1/address"; }

# add_vlan INTERFACE VLAN [PROTOCOL]
add_vlan() {
    modprobe 8021q
    ip -netns "$1" -batch - <<END
link add link $1 name $1.$2 up type vlan id $2 protocol ${3:-802.1q}
address add $(address "$1" 4 "$2")/24 dev $1.$2
address add $(address "$1" 6 "$2")/64 dev $1.$2
END
}

delete_vlan() { ip -netns "$1" link delete "$1.$2"; }

port_is() { [[ $(<"/sys/class/infiniband/mlx5_${1#nic}/ports/1/state") == *"$2" ]]; }

# counters INTERFACE: those of the driver and the device. The names with `vport` in them are the device's own.
counters() {
    if is_function "$1"; then
        inside "$1" ethtool -S "$1"
    else
        (cd "/sys/class/net/$1/statistics" && grep . ./*)
    fi
}

# measure A B COMMAND...: runs COMMAND, for `growth` to say what it did to the counters of two interfaces.
measure() {
    local interface
    for interface in "$1" "$2"; do counters "$interface" >"/tmp/before.$interface"; done
    "${@:3}"
    for interface in "$1" "$2"; do counters "$interface" >"/tmp/after.$interface"; done
}

# growth INTERFACE COUNTER
growth() {
    # shellcheck disable=SC2016
    mawk -F '[ :/]+' -v name="$2" '$2 == name { value[++found] = $3 }
        END { if (found != 2) exit 1; print value[2] - value[1] }' "/tmp/before.$1" "/tmp/after.$1" ||
        fail "$1 has no counter $2"
}

# grew INTERFACE COUNTER LEAST [MOST]
grew() {
    local by
    by=$(growth "$1" "$2")
    ((by >= $3 && by <= ${4:-by})) || fail "$2 of $1 grew by $by; expected at least $3${4:+ and at most $4}"
}

unchanged() { grew "$1" "$2" 0 0; }

# crossed FROM TO KIND LEAST: the devices, unlike a short cut through the kernel, counted that many of KIND.
crossed() {
    ! is_function "$1" || grew "$1" "tx_vport_$3" "$4"
    ! is_function "$2" || grew "$2" "rx_vport_$3" "$4"
}
