// Loops of loops.c, written against UCX's transport layer for `rc_mlx5`, which drives the queues itself.
//
// Each handles REQUESTS requests and checks every result. The device finishes before each loop that polls, and there
// a poll that finds nothing is an error.

#include <uct/api/uct.h>

#include "counted.h"

enum { HANDLER = 1 };
#define SUCCEEDS(call) REQUIRE((call) == UCS_OK)

// One end of a connection. Each has a worker of its own, so that its polls see only its own queues.
struct end {
    uct_worker_h worker;
    uct_iface_h iface;
    uct_ep_h ep;
    char device_address[256], ep_address[256];
};

static uint64_t words[REQUESTS], target;
static unsigned received;

// The data is UCX's again after the call, so a program reads it here.
static ucs_status_t on_message(void *unused, void *data, size_t length, unsigned flags) {
    REQUIRE(length == 8 && received < REQUESTS);
    memcpy(&words[received++], data, 8);
    return UCS_OK;
}

COUNTED post_inline_writes(uct_ep_h ep, uct_rkey_t key) {
    for (int index = 0; index < REQUESTS; index++) SUCCEEDS(uct_ep_put_short(ep, &MESSAGE, 8, (uintptr_t)&target, key));
}

// The eight bytes are the message's header.
COUNTED post_sends(uct_ep_h ep) {
    for (int index = 0; index < REQUESTS; index++) SUCCEEDS(uct_ep_am_short(ep, HANDLER, MESSAGE, NULL, 0));
}

COUNTED poll_writes(uct_worker_h worker) {
    for (int index = 0; index < REQUESTS; index++) REQUIRE(uct_worker_progress(worker) == 1);
}

// UCX posts the buffers again by itself.
COUNTED stream_receives(uct_worker_h worker) {
    for (int index = 0; index < REQUESTS; index++) REQUIRE(uct_worker_progress(worker) == 1);
}

COUNTED poll_nothing(uct_worker_h worker) {
    for (int index = 0; index < REQUESTS; index++) REQUIRE(uct_worker_progress(worker) == 0);
}

static uct_component_h verbs_component(void) {
    uct_component_h *all;
    unsigned count;
    SUCCEEDS(uct_query_components(&all, &count));
    for (unsigned index = 0;; index++) {
        REQUIRE(index < count);
        uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        SUCCEEDS(uct_component_query(all[index], &about));
        if (!strcmp(about.name, "ib")) return all[index];
    }
}

static uct_md_h open_domain(uct_component_h component, uct_md_resource_desc_t *device) {
    uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    SUCCEEDS(uct_component_query(component, &about));
    REQUIRE(about.md_resource_count == 1);
    about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES, about.md_resources = device;
    SUCCEEDS(uct_component_query(component, &about));
    uct_md_config_t *config;
    uct_md_h domain;
    SUCCEEDS(uct_md_config_read(component, NULL, NULL, &config));
    SUCCEEDS(uct_md_open(component, device->md_name, config, &domain));
    return domain;
}

static void open_end(struct end *end, uct_md_h domain, const char *port) {
    ucs_async_context_t *async;
    SUCCEEDS(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    SUCCEEDS(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &end->worker));
    uct_iface_config_t *config;
    SUCCEEDS(uct_md_iface_config_read(domain, "rc_mlx5", NULL, NULL, &config));
    uct_iface_params_t choice = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE, .mode.device = {.tl_name = "rc_mlx5", .dev_name = port},
    };
    SUCCEEDS(uct_iface_open(domain, end->worker, &choice, config, &end->iface));
    SUCCEEDS(uct_iface_set_am_handler(end->iface, HANDLER, on_message, NULL, 0));
    uct_iface_progress_enable(end->iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    SUCCEEDS(uct_ep_create(&(uct_ep_params_t){.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = end->iface}, &end->ep));
    uct_iface_attr_t sizes;
    SUCCEEDS(uct_iface_query(end->iface, &sizes));
    REQUIRE(sizes.device_addr_len <= sizeof end->device_address && sizes.ep_addr_len <= sizeof end->ep_address);
    SUCCEEDS(uct_iface_get_device_address(end->iface, (void *)end->device_address));
    SUCCEEDS(uct_ep_get_address(end->ep, (void *)end->ep_address));
}

static void connect_to(struct end *end, const struct end *peer) {
    SUCCEEDS(uct_ep_connect_to_ep(end->ep, (const void *)peer->device_address, (const void *)peer->ep_address));
    // UCX finishes setting up in its first polls.
    for (int index = 0; index < 16; index++) uct_worker_progress(end->worker);
}

static uct_rkey_t export_target(uct_component_h component, uct_md_h domain) {
    uct_md_attr_t sizes;
    uct_mem_h registration;
    uct_rkey_bundle_t key;
    SUCCEEDS(uct_md_query(domain, &sizes));
    char packed[sizes.rkey_packed_size];
    SUCCEEDS(uct_md_mem_reg(domain, &target, sizeof target, UCT_MD_MEM_ACCESS_RMA, &registration));
    SUCCEEDS(uct_md_mkey_pack(domain, registration, packed));
    SUCCEEDS(uct_rkey_unpack(component, packed, &key));
    return key.rkey;
}

int main(int count, char **arguments) {
    read_pause(count, arguments);
    uct_component_h component = verbs_component();
    uct_md_resource_desc_t device;
    uct_md_h domain = open_domain(component, &device);
    char port[sizeof device.md_name + 2];
    sprintf(port, "%s:1", device.md_name);
    struct end end, peer;
    open_end(&end, domain, port), open_end(&peer, domain, port);
    connect_to(&end, &peer), connect_to(&peer, &end);

    post_inline_writes(end.ep, export_target(component, domain));
    settle();
    poll_writes(end.worker);
    REQUIRE(target == MESSAGE);
    post_sends(end.ep);
    settle();
    stream_receives(peer.worker);
    for (int index = 0; index < REQUESTS; index++) REQUIRE(words[index] == MESSAGE);
    poll_nothing(peer.worker);
    // UCX would warn of all that is still open.
    _exit(0);
}
