// Preloaded into a test's process, which then switches faults on through ctypes.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_int write_period, read_period, writes, reads;

// Every `period`th call fails from now on, or none if it is zero.
void fail_writes(int period) { write_period = period; }
void fail_reads(int period) { read_period = period; }

static int fails(int fd, int period, atomic_int* calls) {
  if (!period || !(fcntl(fd, F_GETFL) & O_RDWR) || ++*calls % period) return 0;
  errno = EIO;
  return 1;
}

ssize_t pwrite64(int fd, const void* bytes, size_t size, off64_t offset) {
  return fails(fd, write_period, &writes) ? -1 : syscall(SYS_pwrite64, fd, bytes, size, offset);
}

ssize_t pread64(int fd, void* bytes, size_t size, off64_t offset) {
  return fails(fd, read_period, &reads) ? -1 : syscall(SYS_pread64, fd, bytes, size, offset);
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))

// The tier calls `fcntl` without libc, so only the kernel can refuse it.
int refuse_direct_io(void) {
  struct sock_filter rules[] = {
      LOAD(nr),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fcntl, 0, 5),
      LOAD(args[1]),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, F_SETFL, 0, 3),
      LOAD(args[2]),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_DIRECT, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}
