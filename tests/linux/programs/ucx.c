/* Two processes exchange tagged messages through UCX, check every byte, and print the transports that they used.
 *
 * Usage: ucx FOLDER 0|1
 * They find each other by files in FOLDER.
 */
#include "payload.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

/* Inline, copied and zero-copy eager messages, then rendezvous. */
static const size_t SIZES[] = {1, 60, 1000, 4099, 8000, 70001, 300000};
enum { SIZE_COUNT = sizeof SIZES / sizeof *SIZES, LARGEST = 300000, MESSAGES = 10 * SIZE_COUNT };
static const ucp_request_param_t PLAIN;

static ucp_worker_h worker;
static uint8_t out[LARGEST], in[LARGEST];

static void must(ucs_status_t status, const char *action) {
    if (status != UCS_OK)
        errx(1, "cannot %s: %s", action, ucs_status_string(status));
}

static void finish(ucs_status_ptr_t request, const char *action) {
    if (!UCS_PTR_IS_PTR(request))
        return must(UCS_PTR_STATUS(request), action);
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    must(ucp_request_check_status(request), action);
    ucp_request_free(request);
}

/* Publishes bytes under one name, and waits for the peer's under another. */
static void trade(const char *ours, const void *bytes, size_t length, const char *theirs) {
    char partial[16];
    snprintf(partial, sizeof partial, "%s.new", ours);
    FILE *file = fopen(partial, "w");
    if (!file || fwrite(bytes, 1, length, file) != length || fclose(file) != 0 || rename(partial, ours) != 0)
        err(1, "cannot write %s", ours);
    while (!(file = fopen(theirs, "r")))
        if (!ucp_worker_progress(worker))
            usleep(1000);
    if (fread(in, 1, sizeof in, file) == 0)
        errx(1, "%s is empty", theirs);
    fclose(file);
}

static ucp_ep_h meet(int rank) {
    ucp_address_t *address;
    size_t length;
    must(ucp_worker_get_address(worker, &address, &length), "get the address");
    trade(rank ? "1" : "0", address, length, rank ? "0" : "1");
    ucp_worker_release_address(worker, address);
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)in};
    ucp_ep_h endpoint;
    must(ucp_ep_create(worker, &peer, &endpoint), "connect");
    return endpoint;
}

/* The two directions carry distant parts of the pattern, so an echo does not pass. */
static size_t exchange(ucp_ep_h endpoint, int rank) {
    size_t done = 0;
    for (int message = 0; message < MESSAGES; message++) {
        size_t size = SIZES[message % SIZE_COUNT];
        fill(out, size, done + rank * 123456789);
        ucs_status_ptr_t receive = ucp_tag_recv_nbx(worker, in, size, message, -1, &PLAIN);
        finish(ucp_tag_send_nbx(endpoint, out, size, message, &PLAIN), "send");
        finish(receive, "receive");
        verify(in, size, done + !rank * 123456789);
        done += size;
    }
    return done;
}

int main(int count, char **words) {
    if (count != 3 || chdir(words[1]) != 0)
        errx(2, "usage: ucx FOLDER 0|1");
    int rank = atoi(words[2]);
    ucp_context_h context;
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    must(ucp_init(&wanted, NULL, &context), "start");
    must(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), "make a worker");

    ucp_ep_h endpoint = meet(rank);
    size_t done = exchange(endpoint, rank);
    ucp_ep_print_info(endpoint, stdout);
    finish(ucp_ep_close_nbx(endpoint, &PLAIN), "disconnect");
    /* The peer may still need acknowledgements from this end. */
    trade(rank ? "1.done" : "0.done", "", 1, rank ? "0.done" : "1.done");
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    printf("verified %zu bytes\n", done);
}
