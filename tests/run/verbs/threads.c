/* Threads that share queues, threads that are cancelled, and forked children. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "rig.h"

enum { THREADS = 4, EACH = 500 };

static struct rig rig;
static atomic_int completed, times_seen[THREADS * EACH];

static void reap(void)
{
    struct ibv_wc wc;
    if (ibv_poll_cq(rig.send_cq, 1, &wc) == 1) {
        EXPECT(wc.status == IBV_WC_SUCCESS);
        times_seen[wc.wr_id]++;
        completed++;
    } else {
        sched_yield();
    }
}

static void *post_and_poll(void *index)
{
    for (int i = 0; i < EACH; i++) {
        struct ibv_send_wr wr = {.wr_id = (intptr_t)index * EACH + i, .send_flags = IBV_SEND_SIGNALED}, *bad;
        for (int error; (error = ibv_post_send(rig.from, &wr, &bad)); reap())
            EXPECT(error == ENOMEM);
    }
    while (completed < THREADS * EACH)
        reap();
    return NULL;
}

static void threads_share_queues(void)
{
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, post_and_poll, (void *)i);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS * EACH; i++)
        EXPECT(times_seen[i] == 1);
}

static void *offer_to_sender(void *unused)
{
    struct ibv_qp_attr attr;
    offer(&rig, rig.from);
    EXPECT(!ibv_query_qp(rig.from, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    EXPECT(!ibv_modify_qp(rig.from, &attr, IBV_QP_STATE));
    return unused;
}

/* A poller that reposts receives, or asks after a failure, holds its completion queue, for which the builder may be waiting. */
static void a_list_being_built_keeps_no_receive_out(void)
{
    pthread_t thread;
    ibv_wr_start(ibv_qp_to_qp_ex(rig.from));
    pthread_create(&thread, NULL, offer_to_sender, NULL);
    EXPECT(!pthread_join(thread, NULL) && !ibv_wr_complete(ibv_qp_to_qp_ex(rig.from)));
}

static void *await_notice(void *unused)
{
    struct ibv_cq *cq;
    ibv_get_cq_event(rig.channel, &cq, &unused);
    return NULL;
}

static void *await_event(void *unused)
{
    ibv_get_async_event(rig.context, &(struct ibv_async_event){0});
    return unused;
}

/* No other call is a cancellation point, not even a post that makes nicsim explain a bad key. */
static void *work_while_cancelled(void *done)
{
    pthread_cancel(pthread_self());
    struct rig own = make_rig(IBV_QPT_RC);
    struct ibv_send_wr wr = {.sg_list = &(struct ibv_sge){0, 8, 0}, .num_sge = 1}, *bad;
    *(int *)done = !ibv_post_send(own.from, &wr, &bad) && !ibv_close_device(own.context);
    pthread_testcancel();
    return NULL;
}

static void threads_can_be_cancelled(void)
{
    void *(*bodies[])(void *) = {await_notice, await_event, work_while_cancelled}, *result;
    int done = 0;
    for (int i = 0; i < 3; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, bodies[i], &done);
        usleep(20000);
        pthread_cancel(thread);
        EXPECT(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    }
    EXPECT(done);
}

static void be_the_child(void)
{
    struct ibv_send_wr wr = {0}, *bad;
    struct ibv_wc wc;
    struct ibv_cq *cq;
    void *context;
    EXPECT(ibv_post_send(rig.from, &wr, &bad) == EPERM && ibv_poll_cq(rig.recv_cq, 1, &wc) < 0);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(rig.from);
    ibv_wr_start(qp);
    ibv_wr_send(qp);
    EXPECT(ibv_wr_complete(qp) == EPERM);
    FAILS(ibv_get_cq_event(rig.channel, &cq, &context), -1, EPERM);
    FAILS(ibv_alloc_pd(rig.context), NULL, EPERM);
    EXPECT(!ibv_destroy_qp(rig.from) && !ibv_destroy_qp(rig.to) && !ibv_destroy_cq(rig.recv_cq));
    EXPECT(!ibv_dereg_mr(rig.mr) && !ibv_dealloc_pd(rig.pd) && !ibv_close_device(rig.context));

    struct rig own = make_rig(IBV_QPT_RC);
    EXPECT(memcmp(&own.self.grh.dgid, &rig.self.grh.dgid, sizeof(union ibv_gid)));
    deliver(&own, 0);
    exit(0);
}

static void a_child_cannot_disturb_its_parent(void)
{
    EXPECT(ibv_is_fork_initialized() != IBV_FORK_DISABLED && !ibv_fork_init() && !ibv_req_notify_cq(rig.recv_cq, 0));
    deliver(&rig, 0);
    int status;
    pid_t child = fork();
    if (!child)
        be_the_child();
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    EXPECT(readable(rig.channel->fd, 60000) && completion(rig.recv_cq).status == IBV_WC_SUCCESS);
    strcpy(rig.bytes, "fresh");
    deliver(&rig, 0);
    EXPECT(completion(rig.recv_cq).status == IBV_WC_SUCCESS && !strcmp(rig.bytes + BYTES / 2, "fresh"));
}

int main(void)
{
    rig = make_rig(IBV_QPT_RC);
    threads_share_queues();
    a_list_being_built_keeps_no_receive_out();
    threads_can_be_cancelled();
    a_child_cannot_disturb_its_parent();
}
