#include "daemon/store/truncation_guard.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <map>
#include <mutex>

namespace ptc {
namespace {

struct Mapping {
  int64_t size_bytes;
  int fd;
};

// The handler may lock this: the fault is a thread's own, and none touches a block under the lock.
std::mutex mutex;
std::map<std::byte*, Mapping> mappings;
struct sigaction previous;

bool Mend(std::byte* address) {
  const std::scoped_lock lock(mutex);
  auto found = mappings.upper_bound(address);
  if (found == mappings.begin()) return false;
  const auto& [data, mapping] = *--found;
  const int64_t page_bytes = getpagesize();
  const int64_t offset = (address - data) / page_bytes * page_bytes;
  if (offset >= mapping.size_bytes) return false;
  // If the filesystem has filled up meanwhile, a private page must do.
  return (ftruncate(mapping.fd, mapping.size_bytes) == 0 &&
          fallocate(mapping.fd, FALLOC_FL_KEEP_SIZE, offset, page_bytes) == 0) ||
         mmap(data + offset, page_bytes, PROT_READ | PROT_WRITE,
              MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
}

void OnBusError(int signal, siginfo_t* fault, void* /*context*/) {
  const int error = errno;
  if (fault->si_code != BUS_ADRERR || !Mend(static_cast<std::byte*>(fault->si_addr))) {
    sigaction(signal, &previous, nullptr);
    raise(signal);
  }
  errno = error;
}

}  // namespace

void GuardAgainstTruncation(std::byte* data, int64_t size_bytes, int fd) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action = {};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous);
  });
  const std::scoped_lock lock(mutex);
  mappings[data] = {size_bytes, fd};
}

void Unguard(std::byte* data) {
  const std::scoped_lock lock(mutex);
  mappings.erase(data);
}

}  // namespace ptc
