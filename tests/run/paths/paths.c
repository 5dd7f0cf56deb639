/* Checks the library's stat, access and open, under `run --device sim --device sim:ib`.
 *
 * With -DLIBRARY it is a shared library, whose constructor runs before that of bareverbs' own.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEPS_ERRNO(success) (errno = EDOM, (success) && errno == EDOM)
#define FAILS(call, error) ((call) == -1 && errno == (error))
#define GID_TYPE(device, index) "/sys/class/infiniband/" device "/ports/1/gid_attrs/types/" index

void check_other_paths(void);

#ifdef LIBRARY

__attribute__((constructor)) void check_other_paths(void) {
    struct stat status;
    umask(0);
    int file = open("made", O_CREAT | O_EXCL | O_WRONLY, 0642);
    assert(file >= 0 && close(file) == 0);
    assert(KEEPS_ERRNO(stat("made", &status) == 0) && status.st_mode == (S_IFREG | 0642));
    assert(KEEPS_ERRNO(access("made", W_OK) == 0) && FAILS(access("made", X_OK), EACCES));
    assert(FAILS(open("made/below", O_RDONLY), ENOTDIR));
    assert(unlink("made") == 0 && FAILS(stat("made", &status), ENOENT));
    assert(FAILS(open((const char *)1, O_RDONLY), EFAULT));
}

#else

static bool holds(const char *path, const char *text) {
    char found[32] = "";
    int file;
    return KEEPS_ERRNO((file = open(path, O_RDONLY | O_CLOEXEC)) >= 0) && fcntl(file, F_GETFD) == FD_CLOEXEC &&
           read(file, found, sizeof found - 1) > 0 && close(file) == 0 && strcmp(found, text) == 0;
}

static void check_device_files(int signal) {
    (void)signal;
    struct stat status;
    assert(KEEPS_ERRNO(stat("/dev/infiniband/bv0", &status) == 0) && S_ISCHR(status.st_mode));
    assert(KEEPS_ERRNO(access("/dev/infiniband/bv1", R_OK | W_OK) == 0));
    assert(holds(GID_TYPE("bv0", "0"), "RoCE v2\n") && holds(GID_TYPE("bv1", "0"), "IB/RoCE v1\n"));

    const char *absent[] = {"/dev/infiniband/bv2", "/dev/infiniband/bv00", "/dev/infiniband/bv0/", "dev/infiniband/bv0",
                            GID_TYPE("bv2", "0"),  GID_TYPE("bv0", "1")};
    for (size_t at = 0; at < sizeof absent / sizeof *absent; at++)
        assert(FAILS(stat(absent[at], &status), ENOENT) && FAILS(open(absent[at], O_RDONLY), ENOENT));
    assert(FAILS(open("/dev/infiniband/bv0", O_RDWR), ENOENT) && FAILS(open(GID_TYPE("bv0", "0"), O_WRONLY), ENOENT));
    check_other_paths();
}

static void check_older_names(void) {
    int (*const versioned)(int, const char *, struct stat *) = dlsym(RTLD_DEFAULT, "__xstat");
    struct stat status;
    struct stat64 wide;
    assert(versioned(1, "/dev/infiniband/bv0", &status) == 0 && S_ISCHR(status.st_mode));
    assert(versioned(1, "/", &status) == 0 && S_ISDIR(status.st_mode));
    assert(stat64("/dev/infiniband/bv0", &wide) == 0 && S_ISCHR(wide.st_mode));
}

static void *open_when_cancelled(void *path) {
    pthread_cancel(pthread_self());
    open(path, O_RDONLY);
    return NULL;
}

static void check_cancellation(void) {
    pthread_t thread;
    void *result;
    assert(mkfifo("fifo", 0600) == 0 && pthread_create(&thread, NULL, open_when_cancelled, "fifo") == 0);
    assert(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED && unlink("fifo") == 0);
}

int main(void) {
    assert(dlerror() == NULL);
    assert(FAILS(access("/dev/infiniband/bv0", F_OK), ENOENT));
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *ethernet = ibv_open_device(devices[0]), *infiniband = ibv_open_device(devices[1]);
    assert(ethernet && infiniband);

    check_device_files(0);
    check_older_names();
    check_cancellation();
    assert(signal(SIGUSR1, check_device_files) != SIG_ERR && raise(SIGUSR1) == 0);
    int status;
    if (fork() == 0) {
        check_device_files(0);
        _exit(0);
    }
    assert(wait(&status) > 0 && status == 0);

    ibv_free_device_list(devices);
    return ibv_close_device(ethernet) || ibv_close_device(infiniband);
}

#endif
