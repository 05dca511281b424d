// Preloaded into the driver. While the file SLOW exists, each large write of a copy, and each
// reflink of a range, takes a third of a second. While STALL exists, they wait.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/fs.h>
#include <stdarg.h>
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

// Writes that are submitted together.
long syscall(long number, ...) {
  static long (*next)(long, ...);
  long words[6];
  va_list arguments;
  va_start(arguments, number);
  for (int index = 0; index < 6; index++) words[index] = va_arg(arguments, long);
  va_end(arguments);
  for (long index = 0; number == SYS_io_submit && index < words[1]; index++) {
    const struct iocb *request = ((struct iocb **)words[2])[index];
    if (request->aio_lio_opcode == IOCB_CMD_PWRITE && request->aio_nbytes >= 65536) dawdle();
  }
  if (!next) next = (long (*)(long, ...))dlsym(RTLD_NEXT, "syscall");
  return next(number, words[0], words[1], words[2], words[3], words[4], words[5]);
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
