# shellcheck shell=bash disable=SC2154 # lib.sh sets the variables
# The rules of libibverbs, by the programs in verbs/.

for program in errors traffic events threads endings; do
    compile "$here/verbs/$program.c" -D_GNU_SOURCE -pthread -libverbs -lmlx4 -lmlx5 -lefa
    for device in sim sim:strict,ib; do
        check "$program.c on $device" "$bareverbs" run --device "$device" -- "$scratch/$program"
    done
done
