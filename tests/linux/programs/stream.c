/* Sends from one network namespace to an address in another, and checks every byte that arrives.
 *
 * Usage: stream KIND FROM TO ADDRESS BYTES
 *   tcp       one connection
 *   udp       datagrams of many lengths, some of which need fragments, from many ports
 *   segments  datagrams that the kernel hands over in batches, for the interface to cut up
 *   spoilt    as udp, after two datagrams with wrong checksums, which must not arrive
 */
#define _GNU_SOURCE
#include "payload.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/udp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call) ({ __auto_type result = (call); if (result < 0) err(1, #call); result; })

static const int LENGTHS[] = {1, 17, 18, 19, 200, 1001, 1452, 1472, 1473, 4000, 8952, 8972, 20001};
/* An odd length puts every other segment at an odd offset. A batch ends with a short one. */
enum { SEGMENT = 1201, BATCH = 20 * SEGMENT + 77 };

static const char *from, *to;
static struct addrinfo *address;
static uint8_t buffer[1 << 16];

static int socket_in(const char *namespace, int type, int protocol) {
    char path[64];
    snprintf(path, sizeof path, "/run/netns/%s", namespace);
    int handle = MUST(open(path, O_RDONLY));
    MUST(setns(handle, CLONE_NEWNET));
    close(handle);
    int made = MUST(socket(address->ai_family, type, protocol));
    struct timeval patience = {.tv_sec = 30};
    MUST(setsockopt(made, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience));
    MUST(setsockopt(made, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience));
    return made;
}

/* Leaves its port in `address`. */
static int open_receiver(int type) {
    int receiver = socket_in(to, type, 0);
    MUST(bind(receiver, address->ai_addr, address->ai_addrlen));
    MUST(getsockname(receiver, address->ai_addr, &address->ai_addrlen));
    return receiver;
}

static int open_sender(int type) {
    int sender = socket_in(from, type, 0);
    MUST(connect(sender, address->ai_addr, address->ai_addrlen));
    return sender;
}

static size_t tcp(size_t total) {
    int listener = open_receiver(SOCK_STREAM), status;
    MUST(listen(listener, 1));
    size_t done = 0, length;
    if (MUST(fork()) == 0) {
        for (int sender = open_sender(SOCK_STREAM); done < total; done += length) {
            length = MIN(sizeof buffer, total - done);
            fill(buffer, length, done);
            length = MUST(write(sender, buffer, length));
        }
        exit(0);
    }
    int receiver = MUST(accept(listener, NULL, NULL));
    for (; (length = MUST(read(receiver, buffer, sizeof buffer))); done += length)
        verify(buffer, length, done);
    MUST(wait(&status));
    if (status != 0 || done != total)
        errx(1, "%zu of %zu bytes arrived, and the sender's status is %#x", done, total, status);
    return done;
}

static void send_wrong_checksum(size_t length) {
    struct sockaddr_in6 target;
    memcpy(&target, address->ai_addr, address->ai_addrlen);
    /* Both families keep the port in one place. The two ports cancel out, so the right checksum never varies. */
    struct udphdr header = {.source = ~target.sin6_port, .dest = target.sin6_port, .len = htons(length), .check = 1};
    uint8_t datagram[SEGMENT] = {0};
    memcpy(datagram, &header, sizeof header);
    target.sin6_port = 0;
    int raw = socket_in(from, SOCK_RAW, IPPROTO_UDP);
    MUST(sendto(raw, datagram, length, 0, (struct sockaddr *)&target, address->ai_addrlen));
}

/* Each send waits for the one before to arrive, so that no full queue can excuse a loss. */
static size_t udp(int receiver, size_t total, int segment) {
    size_t done = 0;
    for (size_t round = 0; done < total; round++) {
        int sender = open_sender(SOCK_DGRAM);
        int left = segment ? BATCH : LENGTHS[round % (sizeof LENGTHS / sizeof *LENGTHS)];
        MUST(setsockopt(sender, SOL_UDP, UDP_SEGMENT, &segment, sizeof segment));
        fill(buffer, left, done);
        MUST(write(sender, buffer, left));
        for (int length; left > 0; left -= length, done += length) {
            int expected = segment ? MIN(segment, left) : left;
            length = MUST(read(receiver, buffer, sizeof buffer));
            if (length != expected)
                errx(1, "the datagram at byte %zu has %d bytes, not %d", done, length, expected);
            verify(buffer, length, done);
        }
        close(sender);
    }
    return done;
}

int main(int count, char **words) {
    const struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST};
    if (count != 6 || getaddrinfo(words[4], NULL, &numeric, &address) != 0)
        errx(2, "usage: stream tcp|udp|segments|spoilt FROM TO ADDRESS BYTES");
    const char *kind = words[1];
    size_t total = strtoul(words[5], NULL, 10), done;
    from = words[2], to = words[3];
    if (strcmp(kind, "tcp") == 0) {
        done = tcp(total);
    } else if (strcmp(kind, "udp") == 0 || strcmp(kind, "segments") == 0) {
        done = udp(open_receiver(SOCK_DGRAM), total, strcmp(kind, "segments") == 0 ? SEGMENT : 0);
    } else if (strcmp(kind, "spoilt") == 0) {
        int receiver = open_receiver(SOCK_DGRAM);
        /* For a short frame mlx5e takes the device's verdict, and for a long one its sum. */
        send_wrong_checksum(10);
        send_wrong_checksum(SEGMENT);
        done = udp(receiver, total, 0);
    } else {
        errx(2, "there is no kind '%s'", kind);
    }
    printf("verified %zu bytes\n", done);
}
