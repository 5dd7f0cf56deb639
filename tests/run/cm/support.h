/* What the rdma_cm checks share. Run them in a network namespace of their own: they use fixed ports. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
	do {                                                                                       \
		if (!(condition)) {                                                                \
			fprintf(stderr, "%s:%d: %s (errno %d)\n", __func__, __LINE__, #condition, errno); \
			exit(1);                                                                   \
		}                                                                                  \
	} while (0)
#define OK(call) CHECK((call) == 0)
#define FAILS(call, code) CHECK((errno = 0, (call) == -1 && errno == (code)))

enum { PORT = 7000, SHIFT = 3142, PATIENCE_MS = 30000 };
enum { GAVE_UP = 4, NO_LISTENER = 8, CONSUMER = 28 };

/* The last event that was taken, and its private data. */
static struct rdma_cm_event last;
static char last_data[256];

/* Good until the fourth call after. */
static struct sockaddr *address(const char *ip, int port)
{
	static struct sockaddr_storage ring[4];
	static unsigned next;
	struct addrinfo hints = {.ai_flags = AI_NUMERICHOST}, *found;
	char service[8];

	sprintf(service, "%d", port);
	OK(getaddrinfo(ip, service, &hints, &found));
	void *copy = memcpy(&ring[next++ % 4], found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	return copy;
}

static int readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type, int status)
{
	struct rdma_cm_event *event;

	do {
		CHECK(readable(channel->fd, PATIENCE_MS));
		OK(rdma_get_cm_event(channel, &event));
		last = *event;
		if (last.param.conn.private_data)
			memcpy(last_data, last.param.conn.private_data, last.param.conn.private_data_len);
		OK(rdma_ack_cm_event(event));
	} while (last.event == RDMA_CM_EVENT_TIMEWAIT_EXIT && type != last.event);
	if (last.event != type || last.status != status) {
		fprintf(stderr, "expected %s with status %d, got %s with %d\n", rdma_event_str(type), status,
			rdma_event_str(last.event), last.status);
		exit(1);
	}
	return last.id;
}

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	OK(rdma_create_id(rdma_create_event_channel(), &id, NULL, space));
	return id;
}

static struct rdma_cm_id *listener_on(const char *ip, int port, enum rdma_port_space space)
{
	struct rdma_cm_id *id = new_id(space);

	OK(rdma_bind_addr(id, address(ip, port)));
	OK(rdma_listen(id, 1));
	return id;
}

static void give_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = {.cap = {4, 4, 1, 1, 16}, .qp_type = id->qp_type, .sq_sig_all = 1};

	OK(rdma_create_qp(id, NULL, &wanted));
}

static struct rdma_cm_id *route_to(const char *ip, int port, enum rdma_port_space space)
{
	struct rdma_cm_id *id = new_id(space);

	OK(rdma_resolve_addr(id, NULL, address(ip, port), PATIENCE_MS));
	expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	OK(rdma_resolve_route(id, PATIENCE_MS));
	expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	give_qp(id);
	return id;
}

static struct rdma_cm_id *dial(const char *ip, int port)
{
	struct rdma_cm_id *id = route_to(ip, port, RDMA_PS_TCP);

	OK(rdma_connect(id, NULL));
	return id;
}

static struct rdma_cm_id *admit(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0);

	CHECK(last.listen_id == listener);
	give_qp(id);
	OK(rdma_accept(id, NULL));
	return id;
}

static char *post_receive(struct rdma_cm_id *id)
{
	char *room = calloc(1, 64);

	OK(rdma_post_recv(id, NULL, room, 64, rdma_reg_msgs(id, room, 64)));
	return room;
}

static enum ibv_wc_status receive_status(struct rdma_cm_id *id)
{
	struct ibv_wc completion;

	CHECK(rdma_get_recv_comp(id, &completion) == 1);
	return completion.status;
}

static void carry_message(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	char *room = post_receive(to);

	OK(rdma_post_send(from, NULL, "hello", 6, NULL, IBV_SEND_INLINE));
	CHECK(receive_status(to) == IBV_WC_SUCCESS && !strcmp(room, "hello"));
}

struct ends {
	struct rdma_cm_id *client, *server;
};

static struct ends join(struct rdma_cm_id *listener, const char *ip)
{
	struct ends ends = {.client = dial(ip, ntohs(rdma_get_src_port(listener)))};

	ends.server = admit(listener);
	expect(ends.client->channel, RDMA_CM_EVENT_ESTABLISHED, 0);
	CHECK(expect(listener->channel, RDMA_CM_EVENT_ESTABLISHED, 0) == ends.server);
	carry_message(ends.client, ends.server);
	return ends;
}

/* A TCP socket on which `use`, which is bind or connect, has been called. */
static int tcp(int (*use)(int, const struct sockaddr *, socklen_t), const char *ip, int port)
{
	struct sockaddr *where = address(ip, port);
	int fd = socket(where->sa_family, SOCK_STREAM, 0);

	OK(use(fd, where, sizeof(struct sockaddr_in6)));
	return fd;
}

static void end_child(pid_t child)
{
	OK(kill(child, SIGKILL));
	CHECK(waitpid(child, NULL, 0) == child);
}
