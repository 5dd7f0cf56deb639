/* Two processes with a connected RC queue pair each, for the programs in this folder. */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), exit(1)))

struct end {
    pid_t peer; /* 0 in the child, which receives */
    int socket;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
};

/* Returns once the other end has called it too. */
static inline void meet(struct end *end) {
    char byte = 0;
    MUST(write(end->socket, &byte, 1) == 1 && read(end->socket, &byte, 1) == 1);
}

/* Forks, and returns in both processes. A request fails after `retries` + 1 timeouts of 4.096 us << `timeout`. */
static inline struct end connect_ends(int timeout, int retries) {
    int sockets[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    struct end end = {.peer = fork()};
    MUST(end.peer >= 0);
    end.socket = sockets[end.peer == 0];
    close(sockets[end.peer != 0]);

    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0] && (end.context = ibv_open_device(devices[0])));
    ibv_free_device_list(devices);
    MUST((end.pd = ibv_alloc_pd(end.context)) && (end.cq = ibv_create_cq(end.context, 64, NULL, NULL, 0)));
    struct ibv_qp_init_attr shape = {
        .send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RC, .cap = {32, 32, 1, 1, 0}, .sq_sig_all = 1};
    MUST((end.qp = ibv_create_qp(end.pd, &shape)));

    struct {
        union ibv_gid gid;
        uint64_t number;
    } own = {.number = end.qp->qp_num}, other;
    MUST(ibv_query_gid(end.context, 1, 0, &own.gid) == 0);
    MUST(write(end.socket, &own, sizeof own) == sizeof own && read(end.socket, &other, sizeof other) == sizeof other);

    /* What a mask leaves out stays uninitialised, as it does in many programs. */
    struct ibv_qp_attr to;
    to.qp_state = IBV_QPS_INIT, to.pkey_index = 0, to.port_num = 1, to.qp_access_flags = 0;
    MUST(ibv_modify_qp(end.qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
    to.qp_state = IBV_QPS_RTR, to.path_mtu = IBV_MTU_1024, to.dest_qp_num = other.number, to.rq_psn = 0;
    to.max_dest_rd_atomic = 1, to.min_rnr_timer = 12;
    to.ah_attr = (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh = {.dgid = other.gid, .hop_limit = 1}};
    MUST(ibv_modify_qp(end.qp, &to,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
    to.qp_state = IBV_QPS_RTS, to.timeout = timeout, to.retry_cnt = retries, to.rnr_retry = 7, to.sq_psn = 0;
    to.max_rd_atomic = 1;
    MUST(ibv_modify_qp(end.qp, &to,
                       IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                           IBV_QP_MAX_QP_RD_ATOMIC) == 0);
    meet(&end);
    return end;
}

/* For programs that are not about timeouts: four seconds for each try. */
static inline struct end connect_patient_ends(void) { return connect_ends(20, 7); }

/* Registers whole pages that are not initialised. */
static inline struct ibv_mr *registered(struct end *end, size_t len) {
    void *bytes = aligned_alloc(4096, len);
    struct ibv_mr *region = bytes ? ibv_reg_mr(end->pd, bytes, len, IBV_ACCESS_LOCAL_WRITE) : NULL;
    MUST(region);
    return region;
}

/* The parent sends the whole region, and the child receives into it. */
static inline void post(struct end *end, struct ibv_mr *region) {
    struct ibv_sge bytes = {(uintptr_t)region->addr, region->length, region->lkey};
    struct ibv_send_wr send = {.sg_list = &bytes, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
    struct ibv_recv_wr receive = {.sg_list = &bytes, .num_sge = 1}, *bad_receive;
    MUST((end->peer ? ibv_post_send(end->qp, &send, &bad_send) : ibv_post_recv(end->qp, &receive, &bad_receive)) == 0);
}

static inline enum ibv_wc_status completion(struct end *end) {
    struct ibv_wc done;
    int count;
    while ((count = ibv_poll_cq(end->cq, 1, &done)) == 0) usleep(100);
    MUST(count == 1);
    return done.status;
}

static inline void transfer(struct end *end, struct ibv_mr *region) {
    post(end, region);
    MUST(completion(end) == IBV_WC_SUCCESS);
}

static inline bool holds_only(struct ibv_mr *region, char byte) {
    for (size_t at = 0; at < region->length; at++)
        if (((char *)region->addr)[at] != byte) return false;
    return true;
}

/* The exit code for either process: the parent's is the child's. */
static inline int outcome(struct end *end) {
    int status = 0;
    MUST(!end->peer || waitpid(end->peer, &status, 0) == end->peer);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
