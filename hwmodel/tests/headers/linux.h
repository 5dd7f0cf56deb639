/* The kernel headers that the probe sees. */
#include <linux/kconfig.h>
#include <linux/compiler_types.h>
#include <linux/mlx5/driver.h>
#include <linux/mlx5/cq.h>
#include <linux/mlx5/port.h>
#include <linux/mlx5/qp.h>
#include <linux/mlx5/vport.h>
#include <linux/if_vlan.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <net/ip.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_hdrs.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_pack.h>
#include <rdma/ib_smi.h>
#include <rdma/ibta_vol1_c12.h>

/* Whether any bit is set in one of the CM's byte arrays. */
#define CM_ANY(field, p) CM_ANY_AT(field, p)
#define CM_ANY_AT(message, offset, type, bits, p) \
    ({ int any = 0; for (int at = 0; at < (bits) / 8; at++) any |= ((const u8 *)(p))[(offset) + at]; any; })

#define ID_OF(name) ID_OF_##name = __builtin_bswap16(CM_##name##_ATTR_ID)
enum { ID_OF(REQ), ID_OF(MRA), ID_OF(REJ), ID_OF(REP), ID_OF(RTU), ID_OF(DREQ), ID_OF(DREP), ID_OF(SIDR_REQ), ID_OF(SIDR_REP) };

/* The word that Linux writes to a CQ's doorbell. */
static u32 cq_arm_word(unsigned sequence, u32 request, u32 consumer)
{
    static __be32 record, uar[1024];
    static struct mlx5_core_cq cq = { .arm_db = &record };

    cq.arm_sn = sequence;
    mlx5_cq_arm(&cq, request, uar, consumer);
    return be32_to_cpu(uar[MLX5_CQ_DOORBELL / sizeof *uar]);
}
