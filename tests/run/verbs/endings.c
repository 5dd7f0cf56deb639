/* How threads, contexts and processes end. Each check has a process of its own; an argument picks one by name. */

#include <dlfcn.h>
#include <ifaddrs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "rig.h"

static struct rig rig;

static void expect_success_of(pid_t child)
{
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static atomic_int waiter;

static void *await_either(void *wants_notice)
{
    struct ibv_cq *cq;
    waiter = gettid();
    if (wants_notice)
        ibv_get_cq_event(rig.channel, &cq, &wants_notice);
    else
        ibv_get_async_event(rig.context, &(struct ibv_async_event){0});
    return NULL;
}

static int is_asleep(int thread)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    FILE *file = fopen(path, "r");
    EXPECT(file && fscanf(file, "%*d %*s %c", &state) == 1 && !fclose(file));
    return state == 'S';
}

static void a_waiter_outlasts_its_context(void)
{
    for (intptr_t wants_notice = 0; wants_notice < 2; wants_notice++) {
        pthread_t thread;
        void *result;
        rig = make_rig(IBV_QPT_RC);
        int fd = wants_notice ? rig.channel->fd : rig.context->async_fd;
        waiter = 0;
        pthread_create(&thread, NULL, await_either, (void *)wants_notice);
        while (!waiter || !is_asleep(waiter))
            usleep(1000);
        EXPECT(!ibv_close_device(rig.context));
        usleep(100000);
        pthread_cancel(thread);
        EXPECT(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
        FAILS(fcntl(fd, F_GETFD), -1, EBADF);
    }
}

static atomic_int worked;

static void *work_on(void *main_thread)
{
    /* The name of one of the library's threads does not make it one. */
    pthread_setname_np(pthread_self(), "nicsim");
    EXPECT(!pthread_join((pthread_t)main_thread, NULL));
    usleep(300000);
    struct rig late = make_rig(IBV_QPT_RC);
    deliver(&rig, 0);
    deliver(&late, 0);
    worked = 1;
    return NULL;
}

static void demand_work(void)
{
    if (!worked)
        _exit(1);
}

static void a_process_ends_with_its_last_thread(void)
{
    pthread_t thread;
    atexit(demand_work);
    rig = make_rig(IBV_QPT_RC);
    pthread_create(&thread, NULL, work_on, (void *)pthread_self());
    pthread_exit(NULL);
}

static void *list_interfaces_while_cancelled(void *unused)
{
    struct ifaddrs *list;
    pthread_cancel(pthread_self());
    worked = !getifaddrs(&list);
    pthread_testcancel();
    return unused;
}

/* The library wraps getifaddrs, and nothing may unwind through the wrapper. */
static void listing_interfaces_defers_cancellation(void)
{
    pthread_t thread;
    void *result;
    pthread_create(&thread, NULL, list_interfaces_while_cancelled, NULL);
    EXPECT(!pthread_join(thread, &result) && result == PTHREAD_CANCELED && worked);
}

static void clean_up(void)
{
    EXPECT(!ibv_destroy_qp(rig.from) && !ibv_destroy_qp(rig.to) && !ibv_destroy_cq(rig.recv_cq));
}

/* The handler is older than the device. */
static void a_fork_handler_can_clean_up(void)
{
    pthread_atfork(NULL, NULL, clean_up);
    rig = make_rig(IBV_QPT_RC);
    EXPECT(!ibv_req_notify_cq(rig.recv_cq, 0));
    deliver(&rig, 0);
    EXPECT(readable(rig.channel->fd, 60000));
    pid_t child = fork();
    if (!child)
        _exit(0);
    expect_success_of(child);
    EXPECT(readable(rig.channel->fd, 0));
}

static void compare_addresses(void)
{
    union ibv_gid gid;
    _exit(ibv_query_gid(open_device(), 1, 0, &gid) || memcmp(&gid, &rig.self.grh.dgid, sizeof gid));
}

static void an_exit_handler_finds_the_same_function(void)
{
    atexit(compare_addresses);
    rig = make_rig(IBV_QPT_RC);
}

static struct ibv_send_wr late_write;
static _Atomic(char *) watched;

/* Stands in for the C library's, to write to a buffer at the moment that it is freed. */
void free(void *bytes)
{
    extern void __libc_free(void *);
    if (bytes && bytes == watched) {
        watched = NULL;
        struct ibv_send_wr *bad;
        EXPECT(!ibv_post_send(rig.from, &late_write, &bad));
        usleep(200000);
        EXPECT(!*(char *)bytes);
    }
    __libc_free(bytes);
}

static void a_close_frees_a_buffer_after_its_key(void)
{
    void *(*alloc_buf)(struct ibv_pd *, size_t, void **) = dlsym(RTLD_DEFAULT, "ibv_alloc_buf");
    struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
    rig = make_rig(IBV_QPT_RC);
    struct rig far = make_rig(IBV_QPT_RC);
    void *buf;
    char *bytes = alloc_buf(far.pd, BYTES, &buf);
    struct ibv_mr *mr = ibv_reg_mr(far.pd, bytes, BYTES, ALL_ACCESS);
    pair_up(&far, IBV_QPT_RC, NULL);
    EXPECT(mr && !ibv_modify_qp(rig.from, &reset, IBV_QP_STATE) && !ibv_modify_qp(far.to, &reset, IBV_QP_STATE));
    bring_up(&rig, rig.from, far.to->qp_num);
    bring_up(&far, far.to, rig.from->qp_num);
    struct ibv_sge data = range(&rig, 0, 1);
    late_write = (struct ibv_send_wr){.sg_list = &data, .num_sge = 1, .wr.rdma = {(uintptr_t)bytes, mr->rkey}};
    *rig.bytes = 1;
    watched = bytes;
    EXPECT(!ibv_close_device(far.context) && !watched);
}

#define RUN(check)                             \
    if (argc < 2 || !strcmp(argv[1], #check)) { \
        fprintf(stderr, "%s\n", #check);       \
        pid_t child = fork();                  \
        if (!child)                            \
            check(), exit(0);                  \
        expect_success_of(child);              \
    }

int main(int argc, char **argv)
{
    RUN(a_waiter_outlasts_its_context);
    RUN(a_process_ends_with_its_last_thread);
    RUN(listing_interfaces_defers_cancellation);
    RUN(a_fork_handler_can_clean_up);
    RUN(an_exit_handler_finds_the_same_function);
    RUN(a_close_frees_a_buffer_after_its_key);
}
