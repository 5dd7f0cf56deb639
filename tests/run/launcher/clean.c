/* A correct program, which sends ten checked messages. Usage: clean closes|exits|sleeps */
#include "ends.h"

/* Statics, so that a leak checker finds what this program leaves open. */
static struct end end;
static struct ibv_mr *region;

int main(int count, char **words) {
    MUST(count == 2 && chdir("/") == 0);
    end = connect_patient_ends();
    region = registered(&end, 8192);
    for (char byte = 0; byte < 10; byte++) {
        if (end.peer) memset(region->addr, byte, region->length);
        if (!end.peer) post(&end, region);
        meet(&end);
        if (end.peer) post(&end, region);
        MUST(completion(&end) == IBV_WC_SUCCESS && holds_only(region, byte));
    }
    meet(&end);
    if (strcmp(words[1], "closes") == 0) {
        void *bytes = region->addr;
        MUST(ibv_destroy_qp(end.qp) == 0 && ibv_destroy_cq(end.cq) == 0 && ibv_dereg_mr(region) == 0);
        MUST(ibv_dealloc_pd(end.pd) == 0 && ibv_close_device(end.context) == 0);
        free(bytes);
    } else if (strcmp(words[1], "sleeps") == 0 && end.peer) {
        pause();
    }
    return outcome(&end);
}
