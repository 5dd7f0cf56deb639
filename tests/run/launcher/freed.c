/* A program with a use after free: it sends from a buffer that it has freed. */
#include "ends.h"

int main(void) {
    struct end end = connect_patient_ends();
    struct ibv_mr *region = registered(&end, 256 << 10);
    if (end.peer) {
        memset(region->addr, 1, region->length);
        free(region->addr);
    }
    post(&end, region);
    if (end.peer) completion(&end);
    meet(&end);
    return outcome(&end);
}
