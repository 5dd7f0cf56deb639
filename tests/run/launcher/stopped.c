/* Stops its peer for three times as long as its retries last, with more on the way than a ring holds, and prints how
 * the send ends. Usage: stopped continues|kills */
#include <signal.h>

#include "ends.h"

int main(int count, char **words) {
    MUST(count == 2);
    struct end end = connect_ends(15, 1);
    struct ibv_mr *region = registered(&end, 2 << 20);
    if (!end.peer) {
        char byte;
        post(&end, region);
        meet(&end);
        MUST(read(end.socket, &byte, 1) == 0);
        return completion(&end) == IBV_WC_SUCCESS && holds_only(region, 7) ? 0 : 1;
    }

    int status;
    meet(&end);
    MUST(kill(end.peer, SIGSTOP) == 0 && waitpid(end.peer, &status, WUNTRACED) == end.peer && WIFSTOPPED(status));
    memset(region->addr, 7, region->length);
    post(&end, region);
    sleep(1);
    MUST(kill(end.peer, strcmp(words[1], "kills") == 0 ? SIGKILL : SIGCONT) == 0);
    enum ibv_wc_status ending = completion(&end);
    puts(ending == IBV_WC_SUCCESS ? "delivered" : ending == IBV_WC_RETRY_EXC_ERR ? "retry exceeded" : "another error");
    if (ending != IBV_WC_SUCCESS) return kill(end.peer, SIGKILL);
    close(end.socket);
    return outcome(&end);
}
