// Preloaded into the driver. While the file SLOW exists, each large write of a copy, and each
// reflink of a range, takes a third of a second. While STALL exists, they wait.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((constructor)) static void spare_children(void) { unsetenv("LD_PRELOAD"); }

static void dawdle(void) {
  while (!access("STALL", F_OK)) usleep(200000);
  for (int nap = 0; nap < 30 && !access("SLOW", F_OK); nap++) usleep(11000);
}

ssize_t pwrite64(int fd, const void *bytes, size_t length, off64_t offset) {
  if (length >= 65536) dawdle();
  return syscall(SYS_pwrite64, fd, bytes, length, offset);
}

// While STALL_CUT exists, a cut in several steps waits in its first, which is far longer than the first of a pass.
static void stall_cut(const struct file_clone_range *range) {
  static __u64 first_of_a_pass;
  if (range->src_offset) return;
  if (!first_of_a_pass) first_of_a_pass = range->src_length;
  while (range->src_length > first_of_a_pass + (32 << 20) && !access("STALL_CUT", F_OK)) {
    close(creat("stalled", 0600));
    usleep(11000);
  }
}

int ioctl(int fd, unsigned long request, void *argument) {
  if (request == FICLONERANGE) {
    dawdle();
    stall_cut(argument);
  }
  return syscall(SYS_ioctl, fd, request, argument);
}
