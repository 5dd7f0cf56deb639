// What the programs that `count` runs have in common.

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { REQUESTS = 2048 };
#define COUNTED __attribute__((noipa)) static void
#define REQUIRE(condition) (__builtin_expect(!!(condition), 1) ? (void)0 : fail(__LINE__, #condition))

static const uint64_t MESSAGE = 0x0123456789abcdef;
static unsigned pause_ms;

__attribute__((noreturn, cold)) static void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: %s is false (errno: %s)\n", line, condition, strerror(errno));
    exit(1);
}

static void read_pause(int count, char **arguments) {
    REQUIRE(count == 2 && sscanf(arguments[1], "%u", &pause_ms) == 1);
}

// Lets the device finish.
static void settle(void) { usleep(pause_ms * 1000); }
