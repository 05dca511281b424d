// Preloaded into the driver. While the file SLOW exists, each large write of a copy takes a third of a second.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((constructor)) static void spare_children(void) { unsetenv("LD_PRELOAD"); }

ssize_t pwrite64(int fd, const void *bytes, size_t length, off64_t offset) {
  for (int nap = 0; nap < 30 && length >= 65536 && !access("SLOW", F_OK); nap++) usleep(11000);
  return syscall(SYS_pwrite64, fd, bytes, length, offset);
}
