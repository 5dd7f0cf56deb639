/* A library that lets hooks.c act just after munmap's system call, or in the constructor of a second copy. */

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

__thread void (*after_munmap)(void *start);

void (*on_load)(void);

__attribute__((constructor)) static void loaded(void)
{
    if (on_load)
        on_load();
}

int munmap(void *start, size_t len)
{
    int result = syscall(SYS_munmap, start, len);
    void (*then)(void *) = after_munmap;
    after_munmap = NULL;
    if (then)
        then(start);
    return result;
}
