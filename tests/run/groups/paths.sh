# shellcheck shell=bash disable=SC2154 # lib.sh sets the variables
# The files of a device that the library pretends to have, and the paths that it must leave alone.

finds_only_our_files() {
    cd "$scratch" || return
    compile "$here/paths/paths.c" -DLIBRARY -shared -fPIC
    mv paths libearly.so
    compile "$here/paths/paths.c" "$@" -L. -learly -Wl,-rpath,"$scratch" -libverbs
    "$bareverbs" run --device sim --device sim:ib -- ./paths
}
check 'stat, access and open' finds_only_our_files
check 'stat, access and open under AddressSanitizer' finds_only_our_files -fsanitize=address
