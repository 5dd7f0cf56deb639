/* Registered memory leaves the process in each way that it can, and a peer goes on writing to it.
 * Prints the address of each region that the model should name. */

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "rig.h"

enum { PAGE = 4096, LEN = 256 * PAGE, MIDDLE = LEN / 2, OURS = 0x11, THEIRS = 0x77, RACES = 200 };

static struct rig rig;

static char *map(char *at, int flags)
{
    char *start = mmap(at, LEN, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
    EXPECT(start != MAP_FAILED);
    return memset(start, OURS, LEN);
}

static char *attach(char *at, int flags)
{
    int segment = shmget(IPC_PRIVATE, LEN, 0600);
    char *start = shmat(segment, at, flags);
    EXPECT(start != MAP_FAILED && !shmctl(segment, IPC_RMID, NULL));
    return memset(start, OURS, LEN);
}

static struct ibv_mr *registered(char *start)
{
    struct ibv_mr *mr = ibv_reg_mr(rig.pd, start, LEN, ALL_ACCESS);
    EXPECT(mr);
    return mr;
}

static void peer_writes(struct ibv_mr *mr, size_t offset)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {(uintptr_t)mr->addr + offset, mr->rkey}};
    EXPECT(request(&rig, rig.from, wr) == IBV_WC_SUCCESS);
}

static int is_mapped(char *address)
{
    return !msync((void *)((uintptr_t)address & -PAGE), PAGE, MS_ASYNC);
}

/* The write succeeds, and leaves alone whatever is at the address now. */
static void is_harmless(struct ibv_mr *mr)
{
    char *target = (char *)mr->addr + MIDDLE;
    printf("%#lx\n", (uintptr_t)mr->addr & -PAGE);
    peer_writes(mr, MIDDLE);
    EXPECT(!is_mapped(target) || *target != THEIRS);
    EXPECT(!ibv_dereg_mr(mr));
}

static void arrives(struct ibv_mr *mr, size_t offset)
{
    peer_writes(mr, offset);
    EXPECT(((char *)mr->addr)[offset] == THEIRS);
}

static void by_munmap(void)
{
    struct ibv_mr *mr = registered(map(NULL, MAP_PRIVATE));
    EXPECT(!munmap(mr->addr, LEN));
    is_harmless(mr);
}

static void by_syscall_and_registered_anew(void)
{
    struct ibv_mr *mr = registered(map(NULL, MAP_PRIVATE));
    EXPECT(!syscall(SYS_munmap, mr->addr, LEN));
    struct ibv_mr *anew = registered(map(mr->addr, MAP_PRIVATE | MAP_FIXED_NOREPLACE));
    is_harmless(mr);
    arrives(anew, MIDDLE);
    EXPECT(!ibv_dereg_mr(anew));
}

static void by_map_fixed(void)
{
    struct ibv_mr *mr = registered(map(NULL, MAP_PRIVATE));
    map(mr->addr, MAP_PRIVATE | MAP_FIXED);
    is_harmless(mr);
}

static void by_shrinking(void)
{
    struct ibv_mr *mr = registered(map(NULL, MAP_PRIVATE));
    EXPECT(mremap(mr->addr, LEN, MIDDLE, 0) == mr->addr);
    arrives(mr, MIDDLE - 8);
    is_harmless(mr);
}

static void by_moving(void)
{
    struct ibv_mr *from = registered(map(NULL, MAP_PRIVATE)), *to = registered(map(NULL, MAP_PRIVATE));
    EXPECT(mremap(from->addr, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, to->addr) == to->addr);
    is_harmless(to);
    peer_writes(from, 0);
    EXPECT(!ibv_dereg_mr(from));
}

static void by_discarding(void)
{
    struct ibv_mr *mr = registered(map(NULL, MAP_PRIVATE));
    EXPECT(!madvise(mr->addr, LEN, MADV_DONTNEED));
    is_harmless(mr);
}

/* sim:strict holds shared memory by a second mapping, and has nothing to say about it. */
static void by_shmdt_and_shmat(void)
{
    struct ibv_mr *mr = registered(attach(NULL, 0));
    EXPECT(!shmdt(mr->addr));
    peer_writes(mr, MIDDLE);
    char *start = map(mr->addr, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
    EXPECT(!ibv_dereg_mr(mr));
    mr = registered(start);
    attach(start, SHM_REMAP);
    is_harmless(mr);
}

static void by_sbrk(void)
{
    char *start = sbrk(LEN);
    struct ibv_mr *mr = registered(start);
    EXPECT(sbrk(-LEN) == start + LEN && !is_mapped(start + MIDDLE));
    EXPECT(sbrk(LEN) == start);
    is_harmless(mr);
}

static void by_free_and_realloc(void)
{
    EXPECT(mallopt(M_MMAP_THRESHOLD, LEN / 4));
    struct ibv_mr *mr = registered(malloc(LEN));
    free(mr->addr);
    char *next = calloc(1, LEN);
    is_harmless(mr);
    mr = registered(next);
    EXPECT(realloc(next, MIDDLE / 2) == mr->addr);
    arrives(mr, 0);
    is_harmless(mr);
}

/* The pages go only when a later block is freed. */
static void *by_trimming(void *unused)
{
    EXPECT(mallopt(M_MMAP_THRESHOLD, 8 * LEN) && mallopt(M_TRIM_THRESHOLD, LEN / 4));
    /* Leaves the heap some room below, for what registration allocates. */
    char *volatile room = malloc(MIDDLE), *first = malloc(LEN), *volatile last = malloc(2 * LEN);
    free(room);
    struct ibv_mr *mr = registered(first);
    free(first);
    free(last);
    memset(last = malloc(4 * LEN), OURS, 4 * LEN);
    is_harmless(mr);
    return unused;
}

static void what_keeps_the_pages_changes_nothing(void)
{
    struct ibv_mr *mr = registered(map(NULL, MAP_SHARED));
    EXPECT(!madvise(mr->addr, LEN, MADV_DONTNEED));
    FAILS(munmap((char *)mr->addr + 1, LEN), -1, EINVAL);
    FAILS(mmap(mr->addr, LEN, PROT_READ, MAP_SHARED | MAP_FIXED, -1, 0), MAP_FAILED, EBADF);
    arrives(mr, 0);
    EXPECT(!ibv_dereg_mr(mr));

    char *start = map(NULL, MAP_PRIVATE);
    EXPECT((mr = ibv_reg_mr(rig.pd, start + PAGE, PAGE, ALL_ACCESS)));
    EXPECT(!mprotect(start, LEN, PROT_READ));
    arrives(mr, 0);
    EXPECT(mremap(start, LEN, 2 * LEN, MREMAP_MAYMOVE) != MAP_FAILED);
    EXPECT(!ibv_dereg_mr(mr));
}

static atomic_int writes, stop;

static void *keep_writing(void *mr)
{
    for (; !stop; writes++)
        peer_writes(mr, writes % (LEN / PAGE) * PAGE);
    return NULL;
}

static void under_traffic(void)
{
    char *start = map(NULL, MAP_PRIVATE);
    for (int race = 0; race < RACES; race++) {
        struct ibv_mr *mr = registered(start);
        pthread_t writer;
        writes = stop = 0;
        EXPECT(!pthread_create(&writer, NULL, keep_writing, mr));
        while (!writes)
            sched_yield();
        EXPECT(mmap(start, LEN, PROT_NONE, MAP_ANONYMOUS | MAP_PRIVATE | MAP_FIXED, -1, 0) == start);
        map(start, MAP_PRIVATE | MAP_FIXED);
        stop = 1;
        EXPECT(!pthread_join(writer, NULL) && !memchr(start, THEIRS, LEN) && !ibv_dereg_mr(mr));
    }
}

/* Comes last, since nicsim makes no direct copy once a page has had a protection key. */
static void protection_keys_change_nothing(void)
{
    char *start = map(NULL, MAP_PRIVATE);
    struct ibv_mr *mr = registered(start);
    EXPECT(!pkey_mprotect(start, LEN, PROT_READ, -1));
    arrives(mr, 0);

    int key = pkey_alloc(0, PKEY_DISABLE_WRITE);
    if (key < 0) {
        fprintf(stderr, "this machine has no protection keys\n");
    } else {
        EXPECT(!pkey_mprotect(start, LEN, PROT_READ | PROT_WRITE, key));
        arrives(mr, PAGE);
        /* The pages keep their key through both of these. */
        EXPECT(!mprotect(start, LEN, PROT_READ | PROT_WRITE));
        arrives(mr, 2 * PAGE);
        EXPECT(!ibv_dereg_mr(mr) && !pkey_set(key, 0));
        mr = registered(start);
        EXPECT(!pkey_set(key, PKEY_DISABLE_WRITE));
        arrives(mr, 3 * PAGE);
    }
    map(start, MAP_PRIVATE | MAP_FIXED);
    peer_writes(mr, 0);
    EXPECT(*start == OURS && !ibv_dereg_mr(mr));
}

int main(void)
{
    pthread_t thread;
    setvbuf(stdout, NULL, _IONBF, 0);
    rig = make_rig(IBV_QPT_RC);
    memset(rig.bytes, THEIRS, BYTES);
    by_munmap();
    by_syscall_and_registered_anew();
    by_map_fixed();
    by_shrinking();
    by_moving();
    by_discarding();
    by_shmdt_and_shmat();
    by_free_and_realloc();
    by_trimming(NULL);
    EXPECT(!pthread_create(&thread, NULL, by_trimming, NULL) && !pthread_join(thread, NULL));
    by_sbrk();
    what_keeps_the_pages_changes_nothing();
    under_traffic();
    protection_keys_change_nothing();
}
