/* A program that takes any completion for a success, and so loses a message without a word. */
#include "ends.h"

int main(void) {
    struct end end = connect_ends(14, 7);
    struct ibv_mr *region = registered(&end, 4096);
    memset(region->addr, 1, region->length);
    post(&end, region);
    if (end.peer) completion(&end);
    meet(&end);
    return outcome(&end);
}
