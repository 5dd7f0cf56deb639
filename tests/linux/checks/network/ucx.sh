# shellcheck shell=bash
# Parts that check UCX's transports for mlx5, which write the device's queues themselves.

has_published() { [[ -e /tmp/ucx/0 ]]; }

# ucx_over A B TRANSPORT TLS [NAME=VALUE...]: every lane of both ends uses TRANSPORT on that end's function.
ucx_over() {
    local settings=("UCX_TLS=$4" "${@:5}") ends=("$1" "$2") logs=(/tmp/server /tmp/client) n lanes
    rm -rf /tmp/ucx
    mkdir /tmp/ucx
    over_roce "$1" "$2" 1000 has_published "^verified [1-9]" \
        on "$1" env "${settings[@]}" "UCX_NET_DEVICES=$(rdma_device "$1"):1" ucx /tmp/ucx 0 -- \
        on "$2" env "${settings[@]}" "UCX_NET_DEVICES=$(rdma_device "$2"):1" ucx /tmp/ucx 1
    crossed "$1" "$2" rdma_unicast_packets 1000
    for n in 0 1; do
        ! grep -E 'UCX +(WARN|ERROR)' "${logs[n]}" || fail "UCX complained"
        lanes=$(grep 'lane\[' "${logs[n]}") || fail "UCX listed no lanes: $(<"${logs[n]}")"
        ! grep -v ":$3/$(rdma_device "${ends[n]}"):1" <<<"$lanes" || fail "those lanes are not $3"
    done
}

requests() { cat "/sys/class/infiniband/$(rdma_device "$1")/ports/1/hw_counters/rx_$2_requests"; }

# Large messages are read by the receiver, and then written by the sender. UD only sets the connection up.
ucx_rc() {
    local -A schemes=([read]=get_zcopy [write]=put_zcopy)
    local kind before
    for kind in read write; do
        before=$(requests "$1" $kind)
        ucx_over "$1" "$2" rc_mlx5 rc_mlx5,ud_mlx5:aux "UCX_RNDV_SCHEME=${schemes[$kind]}" UCX_RNDV_THRESH=32k
        (($(requests "$1" $kind) > before)) || fail "$1 has answered no RDMA $kind"
    done
}

ucx_ud() { ucx_over "$1" "$2" ud_mlx5 ud_mlx5; }
