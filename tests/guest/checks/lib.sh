# shellcheck shell=bash
# What the guest suite's scripts share, on the host and in the guest.
set -euo pipefail

step() { echo "[${SECONDS}s] $*"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# says TEXT PHRASE...: TEXT holds every PHRASE.
says() {
    local text=$1 phrase
    shift
    for phrase in "$@"; do
        [[ $text == *"$phrase"* ]] || fail "expected '$phrase' in: $text"
    done
}

# refused PHRASE... -- COMMAND...: COMMAND exits 1, not by a panic or a signal, and says every PHRASE.
refused() {
    local phrases=() said status=0
    while [[ $1 != -- ]]; do
        phrases+=("$1")
        shift
    done
    shift
    said=$("$@" 2>&1) || status=$?
    [[ $status == 1 && $said != *panicked* ]] || fail "'$*' exited $status: $said"
    says "$said" "${phrases[@]}"
    echo "    ${said##*$'\n'}"
}

# await COMMAND...: COMMAND succeeds within a minute.
await() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || fail "gave up waiting for: $*"
        sleep 0.1
    done
}

readonly ITERATIONS=200
readonly BENCH_TESTS=7

# all_verified JSON: every test of `bench` found every one of its messages right.
all_verified() {
    local right
    right=$(grep -c "\"verified\":$ITERATIONS,\"mismatches\":0" <<<"$1") || true
    ((right == BENCH_TESTS)) || fail "$right of $BENCH_TESTS tests were verified: $1"
}
