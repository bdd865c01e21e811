#include "daemon/catalog/change_signal.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <atomic>
#include <cerrno>
#include <climits>

#include "absl/strings/str_cat.h"
#include "proto/unique_fd.h"
#include <linux/futex.h>

namespace ptc {

struct ChangeSignal::Words {
  std::atomic<uint32_t> rings;
  std::atomic<int64_t> stalled_ns;
};
static_assert(std::atomic<int64_t>::is_always_lock_free);

absl::StatusOr<std::unique_ptr<ChangeSignal>> ChangeSignal::Open(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  // With its block allocated, a full disk cannot turn a ring into SIGBUS.
  const int error = file.valid() ? posix_fallocate(file.get(), 0, sizeof(Words)) : errno;
  if (error != 0) return absl::ErrnoToStatus(error, absl::StrCat("cannot create ", path));
  void* words = mmap(nullptr, sizeof(Words), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (words == MAP_FAILED) return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", path));
  return std::unique_ptr<ChangeSignal>(new ChangeSignal(static_cast<Words*>(words)));
}

ChangeSignal::~ChangeSignal() { munmap(words_, sizeof(Words)); }

void ChangeSignal::Ring() {
  ++words_->rings;
  syscall(SYS_futex, &words_->rings, FUTEX_WAKE, INT_MAX);
}

uint32_t ChangeSignal::rings() const { return words_->rings; }

void ChangeSignal::Wait(uint32_t seen, absl::Duration timeout) const {
  if (timeout <= absl::ZeroDuration()) return;
  const timespec limit = absl::ToTimespec(timeout);
  syscall(SYS_futex, &words_->rings, FUTEX_WAIT, seen, &limit);
}

int64_t ChangeSignal::stalled_ns() const { return words_->stalled_ns; }

void ChangeSignal::set_stalled_ns(int64_t now_ns) { words_->stalled_ns = now_ns; }

}  // namespace ptc
