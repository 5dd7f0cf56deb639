/* The model's wrappers of munmap and its kin change nothing for a correct program. */

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "rig.h"

extern __thread void (*after_munmap)(void *start);
extern void (*on_load)(void);

static struct rig rig;
static struct ibv_mr *mr;

static void *map(void *at, int flags)
{
    void *start = mmap(at, BYTES, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | MAP_PRIVATE | flags, -1, 0);
    EXPECT(start != MAP_FAILED);
    return start;
}

/* UCX patches the code that this lookup finds. Unless that is the C library's, it misses what `free` unmaps. */
static void lookups_find_the_c_library(void)
{
    void *libc = dlopen("libc.so.6", RTLD_LAZY);
    const char *names[] = {"mmap", "mremap", "madvise", "shmat", "shmdt", "brk", "sbrk", NULL};
    for (const char **name = names; *name; name++)
        EXPECT(dlsym(RTLD_DEFAULT, *name) == dlsym(libc, *name));
    EXPECT(dlsym(RTLD_DEFAULT, "munmap") == dlsym(dlopen("libhook.so", RTLD_LAZY), "munmap"));
}

static void map_and_register(void *start)
{
    EXPECT((mr = ibv_reg_mr(rig.pd, map(start, MAP_FIXED_NOREPLACE), BYTES, ALL_ACCESS)));
}

/* Another thread can do this while the one that unmaps is preempted. */
static void an_address_is_registered_before_its_munmap_returns(void)
{
    after_munmap = map_and_register;
    EXPECT(!munmap(map(NULL, 0), BYTES));
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {(uintptr_t)mr->addr, mr->rkey}};
    memset(rig.bytes, 7, BYTES);
    EXPECT(request(&rig, rig.from, wr) == IBV_WC_SUCCESS && *(char *)mr->addr == 7);
}

static void *with_a_cancellation_pending(void *segment)
{
    pthread_cancel(pthread_self());
    return madvise(mr->addr, BYTES, MADV_DONTNEED) || shmdt(segment) ? NULL : segment;
}

static void no_call_becomes_a_cancellation_point(void)
{
    pthread_t thread;
    int id = shmget(IPC_PRIVATE, BYTES, 0600);
    void *segment = shmat(id, NULL, 0), *result;
    EXPECT(!shmctl(id, IPC_RMID, NULL) && (mr = ibv_reg_mr(rig.pd, map(NULL, 0), BYTES, ALL_ACCESS)));
    EXPECT(!pthread_create(&thread, NULL, with_a_cancellation_pending, segment));
    EXPECT(!pthread_join(thread, &result) && result == segment);
}

static void *register_a_page(void *unused)
{
    EXPECT(ibv_reg_mr(rig.pd, map(NULL, 0), BYTES, ALL_ACCESS));
    return unused;
}

static void wait_for_a_registration(void)
{
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, register_a_page, NULL) && !pthread_join(thread, NULL));
    on_load = NULL;
}

/* Before glibc 2.35 the model has to wait for the load. */
static void a_constructor_may_wait_for_a_registration(void)
{
    on_load = wait_for_a_registration;
    EXPECT(!dlsym(RTLD_DEFAULT, "_dl_find_object") || (dlopen("libhook2.so", RTLD_NOW) && !on_load));
}

int main(void)
{
    rig = make_rig(IBV_QPT_RC);
    lookups_find_the_c_library();
    an_address_is_registered_before_its_munmap_returns();
    no_call_becomes_a_cancellation_point();
    a_constructor_may_wait_for_a_registration();
}
