/* A library that wraps munmap, so that hooks.c can act just after the system call. */

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

__thread void (*after_munmap)(void *start);

int munmap(void *start, size_t len)
{
    int result = syscall(SYS_munmap, start, len);
    void (*then)(void *) = after_munmap;
    after_munmap = NULL;
    if (then)
        then(start);
    return result;
}
