# shellcheck shell=bash
# What the suites that boot guests share on the host: running groups of checks, and judging what a guest left.
# shellcheck source=tests/guest/checks/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

rig=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../run")

# Runs the rig. The model's explanations, most of them provoked, are shown only after a failure.
guest() {
    "$rig" --timeout 900 --kernel-log "$scratch/kernel" --nic-reports "$scratch/reports" "$@" 2>"$scratch/stderr" ||
        fail "the guest exited $?: $(tail -n 80 "$scratch/stderr")"
    grep -q "DMAR: IOMMU enabled" "$scratch/kernel" || fail "the guest had no IOMMU"
    ! grep -E "DMAR:.*fault|WARNING:|BUG:|Oops" "$scratch/kernel" || fail "the guest's kernel complained"
}

# The server does the function's DMA, so it sees the faults that the IOMMU of a real host would log.
no_dma_faults() { ! grep -v '"dma_faults":0' "$scratch/reports" || fail "a function faulted on DMA"; }

# resets_with_leftovers N: how many of function N's resets found firmware pages or objects.
resets_with_leftovers() {
    grep -q "/nic$1\"" "$scratch/reports" || fail "function $1 made no report"
    grep "/nic$1\"" "$scratch/reports" | grep -vc '"firmware_pages":0,"objects":0' || true
}

run_group() {
    scratch=$(mktemp -d)
    trap 'jobs -pr | xargs -r kill; wait; rm -r "$scratch"' EXIT
    export BAREVERBS_FABRIC_DIR=$scratch
    "check_${1//-/_}"
}

# run_groups ALL [GROUP...]: runs the function check_GROUP for each, side by side. The default is all of them.
run_groups() {
    local all=$1 groups=("${@:2}") group failed=()
    local -A running
    ((${#groups[@]})) || read -ra groups <<<"$all"
    for group in "${groups[@]}"; do
        [[ " $all " == *" $group "* ]] || { echo "there is no group '$group'; choose from: $all" >&2 && exit 2; }
    done

    BAREVERBS_GUEST_COMMAND=$("$rig" --setup)
    export BAREVERBS_GUEST_COMMAND
    for group in "${groups[@]}"; do
        (run_group "$group" 2>&1 | sed -u "s/^/$group: /") &
        running[$group]=$!
    done
    for group in "${!running[@]}"; do wait "${running[$group]}" || failed+=("$group"); done
    ((${#failed[@]} == 0)) || fail "${failed[*]}"
    step "passed: ${groups[*]}"
}
