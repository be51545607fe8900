/* Preloaded, this adds 2 ms to each sync, which is what most disks take. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int file) {
    usleep(2000);
    return syscall(SYS_fsync, file);
}

int fdatasync(int file) {
    usleep(2000);
    return syscall(SYS_fdatasync, file);
}
