/* What the programs here share: assertions, and two queue pairs on one device that reach each other. */

#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define EXPECT(claim)                                                                      \
    do {                                                                                   \
        if (!(claim)) {                                                                    \
            fprintf(stderr, "%s:%d: not so: %s (errno %d)\n", __FILE__, __LINE__, #claim, errno); \
            exit(1);                                                                       \
        }                                                                                  \
    } while (0)
/* For calls that return null or -1, and set errno. */
#define FAILS(call, result, number) EXPECT((errno = 0, (call) == (result)) && errno == (number))

enum { DEPTH = 4, QKEY = 77, BYTES = 4096, FIRST_PSN = 0x1234 };
enum { ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };
enum { TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT };

struct rig {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_mr *mr;
    char *bytes;
    struct ibv_ah_attr self;
    struct ibv_qp *from, *to;
};

static inline struct ibv_context *open_device(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    EXPECT(list && list[0]);
    struct ibv_context *context = ibv_open_device(list[0]);
    EXPECT(context);
    ibv_free_device_list(list);
    return context;
}

static inline struct ibv_qp_init_attr_ex shape(struct rig *rig, enum ibv_qp_type type)
{
    return (struct ibv_qp_init_attr_ex){
        .send_cq = rig->send_cq, .recv_cq = rig->recv_cq, .cap = {DEPTH, DEPTH, 2, 2, 16}, .qp_type = type,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = rig->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND,
    };
}

static inline void bring_up(struct rig *rig, struct ibv_qp *qp, uint32_t peer)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .qp_access_flags = ALL_ACCESS, .ah_attr = rig->self,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .rq_psn = FIRST_PSN, .sq_psn = FIRST_PSN, .timeout = 18,
        .max_dest_rd_atomic = 3, .max_rd_atomic = 3, .min_rnr_timer = 1, .retry_cnt = 6, .rnr_retry = 7,
    };
    int rc = qp->qp_type == IBV_QPT_RC;
    int peer_mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                    IBV_QP_MIN_RNR_TIMER;
    int retry_mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    EXPECT(!ibv_modify_qp(qp, &attr, TO_INIT | (rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY)));
    attr.qp_state = IBV_QPS_RTR;
    EXPECT(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | (rc ? peer_mask : 0)));
    attr.qp_state = IBV_QPS_RTS;
    EXPECT(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | (rc ? retry_mask : 0)));
}

/* Makes the rig's queue pairs. The receiver draws on `srq`, unless that is null. */
static inline void pair_up(struct rig *rig, enum ibv_qp_type type, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr_ex init = shape(rig, type);
    EXPECT((rig->from = ibv_create_qp_ex(rig->context, &init)));
    init.srq = srq;
    EXPECT((rig->to = ibv_create_qp_ex(rig->context, &init)));
    bring_up(rig, rig->from, rig->to->qp_num);
    bring_up(rig, rig->to, rig->from->qp_num);
}

static inline struct rig make_rig(enum ibv_qp_type type)
{
    struct rig rig = {.context = open_device(), .bytes = calloc(1, BYTES)};
    struct ibv_port_attr port;
    EXPECT(!ibv_query_port(rig.context, 1, &port));
    rig.self = (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .dlid = port.lid, .grh.hop_limit = 1};
    EXPECT(!ibv_query_gid(rig.context, 1, 0, &rig.self.grh.dgid));
    EXPECT((rig.pd = ibv_alloc_pd(rig.context)));
    EXPECT((rig.channel = ibv_create_comp_channel(rig.context)));
    EXPECT((rig.send_cq = ibv_create_cq(rig.context, 8 * DEPTH, NULL, NULL, 0)));
    EXPECT((rig.recv_cq = ibv_create_cq(rig.context, 8 * DEPTH, rig.bytes, rig.channel, 0)));
    EXPECT((rig.mr = ibv_reg_mr(rig.pd, rig.bytes, BYTES, ALL_ACCESS)));
    pair_up(&rig, type, NULL);
    return rig;
}

static inline struct ibv_sge range(struct rig *rig, size_t offset, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)rig->bytes + offset, length, rig->mr->lkey};
}

/* Posts a receive into the second half of the rig's memory. */
static inline void offer(struct rig *rig, struct ibv_qp *qp)
{
    struct ibv_sge room = range(rig, BYTES / 2, 256);
    struct ibv_recv_wr wr = {.sg_list = &room, .num_sge = 1}, *bad;
    EXPECT(!(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

static inline struct ibv_wc completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc)))
        usleep(100);
    EXPECT(count == 1);
    return wc;
}

/* Posts `wr`, signalled and with the first 8 bytes of the rig's memory, and returns how it ended. */
static inline enum ibv_wc_status request(struct rig *rig, struct ibv_qp *qp, struct ibv_send_wr wr)
{
    struct ibv_sge data = range(rig, 0, 8);
    struct ibv_send_wr *bad;
    wr.sg_list = &data, wr.num_sge = 1, wr.send_flags |= IBV_SEND_SIGNALED;
    EXPECT(!ibv_post_send(qp, &wr, &bad));
    return completion(rig->send_cq).status;
}

/* Sends one message on an RC rig, and leaves its receive's completion in the queue. */
static inline void deliver(struct rig *rig, unsigned flags)
{
    offer(rig, rig->to);
    EXPECT(request(rig, rig->from, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = flags}) == IBV_WC_SUCCESS);
}

static inline int readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}
