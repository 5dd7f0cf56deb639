/* Sends, forks, rewrites the buffer and sends again, and prints what each process saw.
 * Usage: forks never|first|late, which says when it calls ibv_fork_init. */
#include <errno.h>
#include <signal.h>

#include "ends.h"

static void lacks_pages(int signal) { _exit(signal); }

int main(int count, char **words) {
    MUST(count == 2);
    MUST(strcmp(words[1], "first") != 0 || ibv_fork_init() == 0);
    struct end end = connect_patient_ends();
    struct ibv_mr *region = registered(&end, 16384);
    memset(region->addr, end.peer ? 'a' : 0, region->length);
    transfer(&end, region);
    if (!end.peer) {
        transfer(&end, region);
        MUST(holds_only(region, 'a') || holds_only(region, 'b'));
        printf("sent %s data, ", holds_only(region, 'b') ? "new" : "stale");
        fflush(stdout);
        meet(&end);
        return 0;
    }

    bool refused = strcmp(words[1], "late") == 0 && ibv_fork_init() == EINVAL;
    int gate[2], status;
    MUST(pipe(gate) == 0);
    pid_t child = fork();
    if (child == 0) {
        char byte;
        signal(SIGSEGV, lacks_pages);
        close(gate[1]);
        _exit(read(gate[0], &byte, 1) == 0 && holds_only(region, 'a') ? 0 : 1);
    }
    memset(region->addr, 'b', region->length);
    transfer(&end, region);
    meet(&end);
    close(gate[1]);
    MUST(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) != 1);
    const char *names[] = {[IBV_FORK_DISABLED] = "disabled", [IBV_FORK_ENABLED] = "enabled", [IBV_FORK_UNNEEDED] = "unneeded"};
    printf("child %s its pages, protection %s%s\n", WEXITSTATUS(status) ? "lacks" : "has", names[ibv_is_fork_initialized()],
           refused ? ", too late" : "");
    return outcome(&end);
}
