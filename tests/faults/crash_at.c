// Preloaded into the driver. Once the file CRASH_AT holds a new round and a number N, the process is
// killed just before the Nth call from then on that changes a directory, a file's space or what is
// durable, that starts a program, that gives LVM a command, or that writes the notes on mounts.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

static atomic_long steps, last_round;

// mkfs and the other children run undisturbed, and die with the driver.
__attribute__((constructor)) static void spare_children(void) { unsetenv("LD_PRELOAD"); }

static void step(void) {
  char thread[16] = "";
  long round = 0, fatal = 0;
  // Its steps belong to no call.
  if (!prctl(PR_GET_NAME, thread) && !strcmp(thread, "lvm-upkeep")) return;
  FILE *file = fopen("CRASH_AT", "re");
  if (!file) return;
  if (fscanf(file, "%ld %ld", &round, &fatal) == 2) {
    if (atomic_exchange(&last_round, round) != round) steps = 0;
    if (++steps == fatal) {
      kill(getpid(), SIGKILL);
      pause();
    }
  }
  fclose(file);
}

ssize_t write(int fd, const void *bytes, size_t length) {
  if (length > 2 && (!memcmp(bytes, "lv", 2) || !memcmp(bytes, "vg", 2) || !memcmp(bytes, "[{", 2))) step();
  return syscall(SYS_write, fd, bytes, length);
}

#define COUNT(name, parameters, arguments)                          \
  int name parameters {                                             \
    step();                                                         \
    return ((int(*) parameters)dlsym(RTLD_NEXT, #name))arguments;   \
  }

COUNT(fork, (void), ())
COUNT(fsync, (int fd), (fd))
COUNT(fdatasync, (int fd), (fd))
COUNT(syncfs, (int fd), (fd))
COUNT(rename, (const char *from, const char *to), (from, to))
COUNT(mkdir, (const char *path, mode_t mode), (path, mode))
COUNT(unlink, (const char *path), (path))
COUNT(unlinkat, (int dir, const char *path, int flags), (dir, path, flags))
COUNT(ftruncate64, (int fd, off64_t length), (fd, length))
COUNT(fallocate, (int fd, int mode, off_t start, off_t length), (fd, mode, start, length))
COUNT(fallocate64, (int fd, int mode, off64_t start, off64_t length), (fd, mode, start, length))
