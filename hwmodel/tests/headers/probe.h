/* The statements of a probe. Each prints one line of two numbers. */
int printf(const char *, ...);

#define PAIR(a, b) printf("%llu %llu\n", (unsigned long long)(a), (unsigned long long)(b))
#define NUMBER(...) PAIR((__VA_ARGS__), 0)

/* A member's offset and width, in bits. */
#define MEMBER(type, member, bits_per_byte) \
    PAIR(__builtin_offsetof(type, member) * bits_per_byte, sizeof(((type *)0)->member) * bits_per_byte)

/*
 * The offset and width of the bits of *p that an expression reaches: those that make it non-zero when set
 * alone, and those that it sets. Bits with a gap between them give width 0, which matches no field.
 */
#define REACHED(type, ...) do { \
    type object, *p = &object; \
    unsigned char *bytes = (unsigned char *)p; \
    unsigned first = 0, last = 0, count = 0; \
    for (unsigned bit = 0; bit < sizeof object * 8; bit++) { \
        unsigned char mask = 0x80 >> bit % 8; \
        __builtin_memset(p, 0, sizeof object); \
        (void)(__VA_ARGS__); \
        int sets = bytes[bit / 8] & mask; \
        bytes[bit / 8] = mask; \
        if (sets || (__VA_ARGS__)) { \
            first = count++ ? first : bit; \
            last = bit; \
        } \
    } \
    PAIR(first, last - first + 1 == count ? count : 0); \
} while (0)
