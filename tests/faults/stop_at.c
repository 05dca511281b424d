// Preloaded into e2fsck, which is killed just before its Nth write, to the device or to its undo file. N is STOP_AT.
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static void step(int fd) {
  static long writes;
  if (fd > STDERR_FILENO && ++writes == atol(getenv("STOP_AT"))) raise(SIGKILL);
}

ssize_t write(int fd, const void *bytes, size_t length) {
  step(fd);
  return syscall(SYS_write, fd, bytes, length);
}

ssize_t pwrite64(int fd, const void *bytes, size_t length, off64_t offset) {
  step(fd);
  return syscall(SYS_pwrite64, fd, bytes, length, offset);
}
