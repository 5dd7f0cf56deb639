/* Registers so many scattered pages that Linux loads their list in three parts, the last beyond the 16 bits of
 * xlt_offset, and reads from all over the key. Its argument is a RoCE device that no IOMMU translates for. */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "payload.h"

/* One file is mapped many times over. Its pages are a prime number, so that a misplaced part shows other bytes. */
enum { PAGE = 4096, FILE_BYTES = 1021 * PAGE, COPIES = 260, READS = 200, PORT = 1, GID = 1 };
static const size_t KEY_BYTES = (size_t)COPIES * FILE_BYTES;

#define REQUIRE(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static uint8_t *repeated_file(void) {
    int file = memfd_create("pages", 0);
    REQUIRE(file >= 0 && !ftruncate(file, FILE_BYTES));
    uint8_t *memory = mmap(NULL, KEY_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    for (uint8_t *copy = memory; copy < memory + KEY_BYTES; copy += FILE_BYTES)
        REQUIRE(mmap(copy, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == copy);
    fill(memory, FILE_BYTES, 0);
    return memory;
}

static struct ibv_qp *connected_to_itself(struct ibv_pd *pd, struct ibv_cq *cq) {
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .sq_sig_all = 1,
        .cap = {.max_send_wr = 1, .max_send_sge = 1},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    REQUIRE(qp);
    struct ibv_qp_attr wanted = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_READ,
        .ah_attr = {.port_num = PORT, .is_global = 1, .grh = {.sgid_index = GID, .hop_limit = 1}},
        .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .max_dest_rd_atomic = 1, .max_rd_atomic = 1,
    };
    REQUIRE(!ibv_query_gid(pd->context, PORT, GID, &wanted.ah_attr.grh.dgid));
    REQUIRE(!ibv_modify_qp(qp, &wanted, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    wanted.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(qp, &wanted, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    wanted.qp_state = IBV_QPS_RTS;
    REQUIRE(!ibv_modify_qp(qp, &wanted, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                                            IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY));
    return qp;
}

int main(int count, char **arguments) {
    static uint8_t found[2 * PAGE];
    struct ibv_device **device = ibv_get_device_list(NULL);
    REQUIRE(count == 2 && device);
    while (*device && strcmp(ibv_get_device_name(*device), arguments[1]))
        device++;
    struct ibv_context *context = *device ? ibv_open_device(*device) : NULL;
    REQUIRE(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    REQUIRE(pd && cq);
    struct ibv_qp *qp = connected_to_itself(pd, cq);
    uint8_t *memory = repeated_file();
    struct ibv_mr *large = ibv_reg_mr(pd, memory, KEY_BYTES, IBV_ACCESS_REMOTE_READ);
    struct ibv_mr *small = ibv_reg_mr(pd, found, sizeof found, IBV_ACCESS_LOCAL_WRITE);
    REQUIRE(large && small);

    for (size_t read = 0; read <= READS; read++) {
        uint8_t *source = memory + (KEY_BYTES - sizeof found) * read / READS;
        struct ibv_sge into = {.addr = (uintptr_t)found, .length = sizeof found, .lkey = small->lkey};
        struct ibv_send_wr *refused, request = {.opcode = IBV_WR_RDMA_READ, .sg_list = &into, .num_sge = 1};
        request.wr.rdma.remote_addr = (uintptr_t)source, request.wr.rdma.rkey = large->rkey;
        REQUIRE(!ibv_post_send(qp, &request, &refused));
        struct ibv_wc completion;
        while (!ibv_poll_cq(cq, 1, &completion)) {}
        if (completion.status != IBV_WC_SUCCESS || memcmp(found, source, sizeof found))
            errx(1, "wrong data at byte %td, with status: %s", source - memory, ibv_wc_status_str(completion.status));
    }
    return 0;
}
