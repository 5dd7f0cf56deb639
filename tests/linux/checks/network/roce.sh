# shellcheck shell=bash
# Parts that check RoCE. The server is on A and the client on B; either may be the virtio-net, with Soft-RoCE.

port=18515

rdma_device() { if is_function "$1"; then echo "mlx5_${1#nic}"; else echo rxe0; fi; }

gid_table() { ibv_devinfo -v -d "$(rdma_device "$1")" | grep 'GID\['; }
has_gid() { [[ $(gid_table "$1") == *[[:space:]]"$2, RoCE v2"* ]]; }
lacks_gid() { ! has_gid "$@"; }

soft_roce() {
    modprobe -a crc32_generic rdma_rxe
    rdma link add rxe0 type rxe netdev wire0
    await has_gid wire0 "$(address wire0 6)"
}

# over_roce A B LEAST ARG...: `converse ARG...`, during which at least so many RoCE packets go from B to A.
over_roce() {
    measure "$1" "$2" converse "${@:4}"
    crossed "$2" "$1" rdma_unicast_packets "$3"
}

# pair A B READY RESULT COMMAND...: for programs that take a device, a port, and in the client the server's address.
pair() {
    ((port++))
    over_roce "$1" "$2" "$ITERATIONS" "$3" "$4" \
        on "$1" "${@:5}" -d "$(rdma_device "$1")" -p $port -- \
        on "$2" "${@:5}" -d "$(rdma_device "$2")" -p $port "$(address "$1" 4)"
}

# pingpong A B KIND ARG...: GID 1 is the IPv4 address, and 2 the IPv6 one.
pingpong() { pair "$1" "$2" listens_on_tcp "^$ITERATIONS iters in" "ibv_$3_pingpong" -c -n "$ITERATIONS" "${@:4}"; }

# perftest A B tcp|cm PROGRAM BYTES ARG...
perftest() {
    local addressing=(-x 1)
    [[ $3 == tcp ]] || addressing=(-R)
    pair "$1" "$2" "listens_on_$3" "^ +$5 +$ITERATIONS " "$4" -F -s "$5" -n "$ITERATIONS" "${addressing[@]}" "${@:6}"
}

rc_pingpong() { pingpong "$1" "$2" rc -g 1; }

pingpongs() {
    local kind
    for kind in rc uc ud srq; do
        pingpong "$1" "$2" $kind -g 1
        pingpong "$1" "$2" $kind -g 2 -e
    done
}

rc_benchmarks() {
    local how
    for how in tcp cm; do
        perftest "$1" "$2" $how ib_write_bw 16384
        # Each end asks for as many reads at once as its peer does, and Soft-RoCE's 128 are too many for mlx5.
        perftest "$1" "$2" $how ib_read_bw 16384 -o 16
        perftest "$1" "$2" $how ib_send_bw 16384
        perftest "$1" "$2" $how ib_atomic_bw 8 -o 16
    done
}

other_benchmarks() {
    local how
    for how in tcp cm; do
        perftest "$1" "$2" $how ib_write_lat 2
        perftest "$1" "$2" $how ib_read_lat 2
        perftest "$1" "$2" $how ib_send_lat 1024 -c UD
    done
    perftest "$1" "$2" tcp ib_send_lat 4096 -c UC
}

# rping_at A B ADDRESS: the server reads each message and writes it back, and the client compares.
rping_at() {
    local rounds=20
    local options=(-a "$3" -C "$rounds" -S 5000 -V)
    over_roce "$1" "$2" $((5 * rounds)) listens_on_cm "rdma-ping-$((rounds - 1)):" \
        on "$1" rping -s "${options[@]}" -- on "$2" rping -c -v "${options[@]}"
}

rping_ipv4() { rping_at "$1" "$2" "$(address "$1" 4)"; }
rping_ipv6() { rping_at "$1" "$2" "$(address "$1" 6)"; }

rping_vlan() {
    local end family
    for end in "$1" "$2"; do
        add_vlan "$end" 7
        await has_gid "$end" "$(address "$end" 6 7)"
    done
    for family in 4 6; do rping_at "$1" "$2" "$(address "$1" $family 7)"; done
    for end in "$1" "$2"; do
        delete_vlan "$end" 7
        await lacks_gid "$end" "$(address "$end" 6 7)"
    done
}

# cm_example A B PROGRAM: four connections at once, or for udaddy four look-ups of a datagram service.
cm_example() {
    local family server options=(-c 4 -C 10 -S 1000)
    for family in 4 6; do
        server=$(address "$1" $family)
        over_roce "$1" "$2" 40 listens_on_cm "^return status 0" \
            on "$1" "$3" -b "$server" "${options[@]}" -- on "$2" "$3" -s "$server" "${options[@]}"
    done
}

cm_connections() { cm_example "$1" "$2" ucmatose; }
cm_datagrams() { cm_example "$1" "$2" udaddy; }

has_joined() { grep -q "joined dgid" /tmp/server; }

# The receiver ends only when it has every message. Linux's rdma_cm joins no IPv6 group on RoCE v2.
multicast() {
    local messages=20
    local options=(-m 239.1.2.3 -C "$messages" -S 1000)
    measure "$1" "$2" converse has_joined "^return status 0" \
        on "$1" stdbuf -oL mckey -b "$(address "$1" 4)" "${options[@]}" -- \
        on "$2" mckey -s -b "$(address "$2" 4)" "${options[@]}"
    crossed "$2" "$1" rdma_multicast_packets $messages
}

# The second address takes the entry that the first has left, so the device must have forgotten that one.
gids() {
    local before added gid
    before=$(gid_table "$1")
    for added in 10.0.0.77/24 fd00::77/64; do
        gid=${added%/*}
        [[ $gid == *:* ]] || gid=::ffff:$gid
        ip -netns "$1" address add $added dev "$1"
        await has_gid "$1" "$gid"
        rping_at "$1" "$2" "${added%/*}"
        ip -netns "$1" address delete $added dev "$1"
        await lacks_gid "$1" "$gid"
    done
    [[ $(gid_table "$1") == "$before" ]] || fail "the table was $before and is $(gid_table "$1")"
}
