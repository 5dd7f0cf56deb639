// Makes one of each object and takes queue pairs through every state change, so that `check` can compare the
// commands that two drivers send for the same verbs. It opens the device that its argument names, or the first.

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// `check` finds this program in a longer trace by queue pairs with these Q_Keys.
enum { FIRST_MARK = 0x1d2b, LAST_MARK = 0x1d2c };
enum { PORT = 1, PAGE = 4096, QKEY = 0x1234, PSN = 0x5678 };
enum { ALL_REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, strerror(errno)), exit(1)))

static struct ibv_pd *pd;
static struct ibv_cq *send_cq, *receive_cq;
static struct ibv_ah_attr local_path, global_path;
static char *memory;

struct variant {
    enum ibv_qp_type type;
    struct ibv_srq *shared;
    unsigned receives, reads;
    const struct ibv_ah_attr *path;
};

static void register_once(size_t offset, size_t bytes, int access) {
    struct ibv_mr *key = ibv_reg_mr(pd, memory + offset, bytes, access);
    REQUIRE(key && !ibv_dereg_mr(key));
}

static void change(struct ibv_qp *qp, struct ibv_qp_attr *attributes, enum ibv_qp_state state, int mask) {
    attributes->qp_state = state;
    REQUIRE(!(errno = ibv_modify_qp(qp, attributes, IBV_QP_STATE | mask)));
}

// A send with a key that does not exist leaves an unreliable queue pair in the send-error state.
static void fail_a_send(struct ibv_qp *qp) {
    struct ibv_ah *handle = ibv_create_ah(pd, &local_path);
    REQUIRE(handle);
    struct ibv_sge data = {.addr = (uintptr_t)memory, .length = 8, .lkey = 0xbad00};
    struct ibv_send_wr *refused, send = {.opcode = IBV_WR_SEND, .sg_list = &data, .num_sge = 1};
    send.send_flags = IBV_SEND_SIGNALED;
    send.wr.ud.ah = handle, send.wr.ud.remote_qpn = qp->qp_num, send.wr.ud.remote_qkey = QKEY;
    REQUIRE(!ibv_post_send(qp, &send, &refused));
    struct ibv_wc completion;
    int found;
    while (!(found = ibv_poll_cq(send_cq, 1, &completion))) {}
    REQUIRE(found == 1 && completion.status == IBV_WC_LOC_PROT_ERR && !ibv_destroy_ah(handle));
}

static void live_and_die(struct variant variant) {
    struct ibv_qp_init_attr shape = {
        .qp_type = variant.type, .send_cq = send_cq, .recv_cq = receive_cq, .srq = variant.shared,
        .cap = {.max_send_wr = 64, .max_send_sge = 1, .max_recv_wr = variant.receives, .max_recv_sge = 2},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    REQUIRE(qp);
    int reliable = variant.type == IBV_QPT_RC, datagram = variant.type == IBV_QPT_UD;
    int rights = datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    int peer = datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    int responder = reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0;
    int requester = reliable ? IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY : 0;
    struct ibv_qp_attr attributes = {
        .port_num = PORT, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .ah_attr = *variant.path,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .rq_psn = PSN, .sq_psn = PSN,
        .max_dest_rd_atomic = variant.reads, .max_rd_atomic = variant.reads, .min_rnr_timer = 12,
        .timeout = 14, .retry_cnt = 6, .rnr_retry = 5,
    };
    change(qp, &attributes, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights);
    attributes.qp_access_flags = ALL_REMOTE;
    change(qp, &attributes, IBV_QPS_INIT, rights);
    change(qp, &attributes, IBV_QPS_RTR, peer | responder);
    change(qp, &attributes, IBV_QPS_RTS, IBV_QP_SQ_PSN | requester);
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    change(qp, &attributes, IBV_QPS_RTS, rights | (reliable ? IBV_QP_MIN_RNR_TIMER : 0));
    if (!reliable) {
        fail_a_send(qp);
        attributes.cur_qp_state = IBV_QPS_SQE;
        change(qp, &attributes, IBV_QPS_RTS, IBV_QP_CUR_STATE | rights);
    }
    change(qp, &attributes, IBV_QPS_ERR, 0);
    change(qp, &attributes, IBV_QPS_RESET, 0);
    REQUIRE(!ibv_destroy_qp(qp));
}

static void mark(struct ibv_cq *cq, unsigned qkey) {
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_UD, .send_cq = cq, .recv_cq = cq,
        .cap = {.max_send_wr = 64, .max_send_sge = 1, .max_recv_wr = 64, .max_recv_sge = 2},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    REQUIRE(qp);
    struct ibv_qp_attr attributes = {.port_num = PORT, .qkey = qkey};
    change(qp, &attributes, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    REQUIRE(!ibv_destroy_qp(qp));
}

// On Ethernet every path is global, and goes from the port's IPv4 address to itself.
static void find_paths(struct ibv_context *device) {
    struct ibv_port_attr port;
    REQUIRE(!ibv_query_port(device, PORT, &port));
    int ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    local_path = (struct ibv_ah_attr){.port_num = PORT, .dlid = port.lid, .sl = 3};
    global_path = local_path;
    global_path.is_global = 1;
    struct ibv_global_route *route = &global_path.grh;
    *route = (struct ibv_global_route){.hop_limit = 9};
    for (;; route->sgid_index++) {
        REQUIRE(!ibv_query_gid(device, PORT, route->sgid_index, &route->dgid));
        if (!ethernet || !memcmp(route->dgid.raw, "\0\0\0\0\0\0\0\0\0\0\xff\xff", 12)) break;
    }
    if (ethernet) local_path = global_path;
    route->traffic_class = 0x28, route->flow_label = 0xabcde;
}

int main(int count, char **arguments) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    while (count > 1 && devices && *devices && strcmp(ibv_get_device_name(*devices), arguments[1])) devices++;
    REQUIRE(devices && *devices);
    struct ibv_context *device = ibv_open_device(*devices);
    REQUIRE(device && (pd = ibv_alloc_pd(device)) && (memory = aligned_alloc(PAGE, 4 * PAGE)));
    find_paths(device);
    // Linux makes its own queue pair for UMRs at the first registration.
    register_once(0, PAGE, 0);
    struct ibv_cq *mark_cq = ibv_create_cq(device, 1, NULL, NULL, 0);
    REQUIRE(mark_cq);
    mark(mark_cq, FIRST_MARK);

    register_once(0, PAGE, 0);
    register_once(24, 100, IBV_ACCESS_LOCAL_WRITE);
    register_once(8, 3 * PAGE, IBV_ACCESS_LOCAL_WRITE | ALL_REMOTE);

    REQUIRE((send_cq = ibv_create_cq(device, 100, NULL, NULL, 0)));
    REQUIRE((receive_cq = ibv_create_cq(device, 1000, NULL, NULL, 0)));
    struct ibv_srq *shared = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 100, .max_sge = 1}});
    REQUIRE(shared && !ibv_modify_srq(shared, &(struct ibv_srq_attr){.srq_limit = 10}, IBV_SRQ_LIMIT));

    live_and_die((struct variant){IBV_QPT_RC, NULL, 64, 4, &local_path});
    live_and_die((struct variant){IBV_QPT_RC, shared, 0, 3, &global_path});
    live_and_die((struct variant){IBV_QPT_RC, NULL, 0, 0, &local_path});
    live_and_die((struct variant){IBV_QPT_UC, NULL, 64, 0, &global_path});
    live_and_die((struct variant){IBV_QPT_UD, NULL, 64, 0, &local_path});
    REQUIRE(!ibv_destroy_srq(shared) && !ibv_destroy_cq(receive_cq) && !ibv_destroy_cq(send_cq));

    mark(mark_cq, LAST_MARK);
    REQUIRE(!ibv_destroy_cq(mark_cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(device));
    return 0;
}
