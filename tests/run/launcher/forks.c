/* Sends, forks, rewrites the buffer and sends again, and prints what each process saw.
 * Usage: forks never|first|late [orphaned]. The first word says when it calls ibv_fork_init. With the second, the main
 * thread has ended by then. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>

#include "ends.h"

static void lacks_pages(int signal) { _exit(signal); }

static int send_around_a_fork(const char *when) {
    MUST(strcmp(when, "first") != 0 || ibv_fork_init() == 0);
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

    bool refused = strcmp(when, "late") == 0 && ibv_fork_init() == EINVAL;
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

static pthread_t main_thread;

static void *outlive_main(void *when) {
    MUST(pthread_join(main_thread, NULL) == 0);
    exit(send_around_a_fork(when));
}

int main(int count, char **words) {
    MUST(count >= 2);
    if (count == 2) return send_around_a_fork(words[1]);
    pthread_t thread;
    main_thread = pthread_self();
    MUST(pthread_create(&thread, NULL, outlive_main, words[1]) == 0);
    pthread_exit(NULL);
}
