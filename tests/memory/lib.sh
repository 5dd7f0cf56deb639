# shellcheck shell=bash
# Judges a run of `bareverbs selftest`, on the host or in the guest.
set -euo pipefail

export NOTHING='^$'

# passes TITLE MUST_SKIP MAY_SKIP COMMAND...: no check fails, and of those that are skipped, each is named with its
# reason. Checks whose names match MUST_SKIP are skipped, and no other is unless it matches MAY_SKIP.
passes() {
    local title=$1 must_skip=$2 may_skip=$3 start=$SECONDS report status=0 wrong
    shift 3
    report=$("$@" 2>&1) || status=$?
    wrong=$(
        sed -n 's/^ok  *//p' <<<"$report" | grep -E "$must_skip" | sed 's/^/should not have run: /' || true
        sed -n 's/^skip  *//p' <<<"$report" | grep -Ev "$must_skip|$may_skip" | sed 's/^/should have run: /' || true
    )
    if ((status != 0)) || [[ -n $wrong ]] || ! grep -q '^ok' <<<"$report"; then
        printf '%s\n' "$report" "$wrong" "FAILED: $title"
        return 1
    fi
    printf '%s\n' "$title: ${report##*$'\n'}, in $((SECONDS - start)) s" "$(
        sed -nE 's/^ok +(.*control.*)/    as it should: \1/p; /^skip/{N; s/^skip +(.*)\n +/    not run: \1: /p}' <<<"$report"
    )" | grep .
}
