// What the long tasks on files share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "daemon/base/fan_out.h"

namespace ptc::checkpoint {

// Files are read, written and checksummed in extents of at most this size.
inline constexpr int64_t kExtentBytes = 4 << 20;

// How far a task has got. Other threads read it meanwhile.
struct Progress {
  std::atomic<int64_t> done_bytes = 0;
  std::atomic<int64_t> total_bytes = 0;
};

// Calls `task` with 0 to `count - 1`, on a few threads, until a call fails. `buffer` is the
// thread's own, and has kExtentBytes.
inline absl::Status ForEachExtent(size_t count,
                                  absl::FunctionRef<absl::Status(size_t, std::byte* buffer)> task) {
  constexpr size_t kThreads = 4;
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  absl::Status first_failure;
  FanOut(std::min(count, kThreads), [&](size_t) {
    std::vector<std::byte> buffer(kExtentBytes);
    for (size_t index = next++; index < count && !failed; index = next++) {
      const absl::Status status = task(index, buffer.data());
      if (!status.ok() && !failed.exchange(true)) first_failure = status;
    }
  });
  return first_failure;
}

inline absl::Span<char> AsChars(std::byte* bytes, int64_t size_bytes) {
  return {reinterpret_cast<char*>(bytes), static_cast<size_t>(size_bytes)};
}

}  // namespace ptc::checkpoint
