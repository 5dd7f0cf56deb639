/* Bytes that show where in a stream they belong. */
#include <err.h>
#include <stddef.h>
#include <stdint.h>

static uint8_t byte_at(size_t offset) { return (uint32_t)offset * 2654435761u >> 24; }

static void fill(uint8_t *bytes, size_t length, size_t offset) {
    for (size_t at = 0; at < length; at++)
        bytes[at] = byte_at(offset + at);
}

static void verify(const uint8_t *bytes, size_t length, size_t offset) {
    for (size_t at = 0; at < length; at++)
        if (bytes[at] != byte_at(offset + at))
            errx(1, "byte %zu is %#x, not %#x", offset + at, bytes[at], byte_at(offset + at));
}
