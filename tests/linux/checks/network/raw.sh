# shellcheck shell=bash
# Parts that check raw packet queue pairs, their flows and RSS. A and B are both functions.

# The server prints its table's heading just before it posts its receives, and then spins. `ticks` is the caller's.
polls() {
    local stat
    grep -q '#bytes' /tmp/server && read -ra stat <"/proc/$1/stat" && ((stat[13] > ${ticks:=${stat[13]}} + 20))
}

# The server ends only when it has every frame, and its flow keeps them all from the kernel.
raw_bandwidth() {
    local options=(-F -n "$ITERATIONS" -s 1000) result="^ +1000 +$ITERATIONS " ticks=
    measure "$1" "$2" converse polls "$result" on "$1" stdbuf -oL \
        raw_ethernet_bw -d "$(rdma_device "$1")" --server "${options[@]}" -B "$(mac_of "$1")" -E "$(mac_of "$2")" -- \
        on "$2" raw_ethernet_bw -d "$(rdma_device "$2")" --client "${options[@]}" -B "$(mac_of "$2")" -E "$(mac_of "$1")"
    grep -Eq "$result" /tmp/server || fail "the server printed no result: $(</tmp/server)"
    crossed "$2" "$1" unicast_packets "$ITERATIONS"
    grew "$1" rx_packets 0 $((ITERATIONS / 10))
}

# has_replied FROM COMMAND: testpmd's output from that byte on echoes COMMAND, and ends with the next prompt.
has_replied() { [[ $(tail -c +"$1" /tmp/testpmd | tee /tmp/answer) == *"$2"*"testpmd> " ]]; }

# ask COMMAND: testpmd carries it out. Its answer is left in /tmp/answer.
ask() {
    local from=$(($(wc -c </tmp/testpmd) + 1))
    echo "$1" >&"$testpmd"
    await has_replied $from "$1"
}

# counted NAME: the counter of testpmd's port.
counted() {
    ask "show port xstats 0"
    mawk -v name="$1:" '$1 == name { print $2 + 0; found = 1 } END { exit !found }' /tmp/answer
}

has_counted() { (($(counted "$1") >= $2)); }
kernel_has_counted() { measure_again "$1" && (($(growth "$1" rx_packets) >= $2)); }
measure_again() { counters "$1" >"/tmp/after.$1"; }

# DPDK on B sends to A's kernel, and then receives from it, spread over two queues.
testpmd() {
    local testpmd process frames=128 stage to queue
    # testpmd makes the interface promiscuous, of which mlx5e warns on any card while it strips tags.
    on "$2" ethtool -K "$2" rxvlan off
    mkfifo /tmp/commands
    : >/tmp/testpmd
    # shellcheck disable=SC2154
    on "$2" stdbuf -oL dpdk-testpmd --no-telemetry --legacy-mem \
        -a "${functions[${2#nic}]},dv_flow_en=0,rxq_cqe_comp_en=0" -- \
        -i --no-mlockall --total-num-mbufs 4096 --rxq 2 --txq 2 --rss-udp --forward-mode rxonly --eth-peer "0,$(mac_of "$1")" \
        </tmp/commands >/tmp/testpmd 2>&1 &
    process=$!
    exec {testpmd}>/tmp/commands
    # It starts slowly under emulation, so each stage gets its own minute.
    for stage in "Selected IOVA mode" "Interactive-mode" "Configuring Port 0" "testpmd> "; do
        await grep -q "$stage" /tmp/testpmd
    done
    ask "show port summary 0"
    says "$(</tmp/answer)" mlx5_pci up

    # Each queue sends bursts of 32.
    measure "$1" "$1" ask "start tx_first $((frames / 64))"
    await kernel_has_counted "$1" $frames
    grew "$1" rx_vport_unicast_packets $frames $((frames + 2))
    (($(counted tx_good_packets) == frames)) || fail "testpmd sent other than $frames frames: $(</tmp/answer)"

    to=$(address "$2" 4)
    ip -netns "$1" neighbour replace "$to" lladdr "$(mac_of "$2")" dev "$1"
    # shellcheck disable=SC2016
    on "$1" bash -c 'for port in $(seq "$2"); do echo "$port" >"/dev/udp/$1/$port"; done' send "$to" $frames
    await has_counted rx_good_packets $frames
    for queue in 0 1; do
        has_counted "rx_q${queue}_packets" $((frames / 4)) || fail "RSS passed queue $queue by: $(</tmp/answer)"
    done
    step "testpmd sent $frames frames, and received $(counted rx_q0_packets) and $(counted rx_q1_packets)"
    ip -netns "$1" neighbour delete "$to" dev "$1"
    echo quit >&"$testpmd"
    wait "$process" || fail "testpmd exited $?: $(</tmp/testpmd)"
    exec {testpmd}>&-
    rm /tmp/commands
    on "$2" ethtool -K "$2" rxvlan on
}
