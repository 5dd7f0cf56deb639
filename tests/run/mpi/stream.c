/* An MPI program that streams checked messages among all ranks, forks, rewrites its buffers and streams again.
 *
 * Usage: stream [--spoil] ROUNDS [COMMAND]
 * --spoil makes the last rank send one wrong byte after the fork. Rank 0 runs COMMAND once all traffic is over.
 */
#include <mpi.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Inline, copied and zero-copy eager messages, then rendezvous. The odd sizes leave buffers unaligned. */
static const int SIZES[] = {1, 60, 1000, 4099, 8000, 70001, 300000, 1 << 20};
enum { SIZE_COUNT = sizeof SIZES / sizeof *SIZES };

/* One for each peer and size. The buffers are reused, so UCX may keep them registered across the fork. */
struct lane {
    int peer, size;
    uint8_t *out, *in;
};

static int rank, ranks, lane_count;
static struct lane *lanes;
static long checked_messages, checked_bytes;

_Noreturn static void fail(const char *format, ...) {
    char text[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %d: %s\n", rank, text);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

static void *allocate(size_t size) {
    void *memory = calloc(size, 1);
    if (!memory)
        fail("cannot allocate %zu bytes", size);
    return memory;
}

/* Every byte differs from that of the round before, and no page is like another. */
static uint8_t byte_of(int from, int to, int size, int round, int at) {
    return (((uint32_t)(at + size + 7919 * from + 104729 * to) * 2654435761u) >> 24) + round;
}

/* The first byte of the message that is wrong, or -1. */
static int first_wrong(const uint8_t *bytes, int from, int to, int size, int round) {
    for (int at = 0; at < size; at++)
        if (bytes[at] != byte_of(from, to, size, round, at))
            return at;
    return -1;
}

static void make_lanes(void) {
    lanes = allocate(ranks * SIZE_COUNT * sizeof *lanes);
    for (int peer = 0; peer < ranks; peer++)
        for (int kind = 0; kind < SIZE_COUNT && peer != rank; kind++)
            lanes[lane_count++] = (struct lane){peer, SIZES[kind], allocate(SIZES[kind]), allocate(SIZES[kind])};
}

static void exchange(int round, bool spoil) {
    MPI_Request *requests = allocate(2 * lane_count * sizeof *requests), *next = requests;
    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++) {
        for (int at = 0; at < lane->size; at++)
            lane->out[at] = byte_of(rank, lane->peer, lane->size, round, at);
        if (spoil && lane == lanes + lane_count - 1)
            lane->out[lane->size - 1] ^= 1;
        MPI_Irecv(lane->in, lane->size, MPI_BYTE, lane->peer, 0, MPI_COMM_WORLD, next++);
        MPI_Isend(lane->out, lane->size, MPI_BYTE, lane->peer, 0, MPI_COMM_WORLD, next++);
    }
    MPI_Waitall(2 * lane_count, requests, MPI_STATUSES_IGNORE);
    free(requests);

    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++) {
        int wrong = first_wrong(lane->in, lane->peer, rank, lane->size, round);
        if (wrong >= 0)
            fail("round %d: byte %d of %d from rank %d is wrong", round, wrong, lane->size, lane->peer);
        checked_messages++;
        checked_bytes += lane->size;
    }
}

/* The child waits for the end of the pipe, and then must still have the buffers of that round. */
static pid_t fork_witness(int round, int *release) {
    int ends[2];
    pid_t child;
    if (pipe(ends) != 0 || (child = fork()) < 0)
        fail("cannot fork: %m");
    if (child > 0) {
        close(ends[0]);
        *release = ends[1];
        return child;
    }
    char nothing;
    close(ends[1]);
    bool intact = read(ends[0], &nothing, 1) == 0;
    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++)
        intact &= first_wrong(lane->out, rank, lane->peer, lane->size, round) < 0 &&
                  first_wrong(lane->in, lane->peer, rank, lane->size, round) < 0;
    _exit(!intact);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    bool spoil = count > 1 && strcmp(arguments[1], "--spoil") == 0;
    int rounds = count > 1 + spoil ? atoi(arguments[1 + spoil]) : 0, round = 0, release, status;
    if (rounds < 1 || ranks < 2)
        fail("usage, on two ranks or more: stream [--spoil] ROUNDS [COMMAND]");
    const char *command = arguments[2 + spoil];
    make_lanes();

    while (round < rounds)
        exchange(round++, false);
    pid_t child = fork_witness(round - 1, &release);
    while (round < 2 * rounds)
        exchange(round++, spoil && rank == ranks - 1);
    close(release);
    if (waitpid(child, &status, 0) != child || status != 0)
        fail("the child did not keep its data: wait status %#x", status);

    long own[] = {checked_messages, checked_bytes}, all[2];
    MPI_Reduce(own, all, 2, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%d ranks verified %ld messages and %ld bytes\n", ranks, all[0], all[1]);
        fflush(stdout);
        if (command && system(command) != 0)
            fail("'%s' failed", command);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
