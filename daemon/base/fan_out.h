#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/base/thread.h"

namespace ptc {

// Calls `call(0)` to `call(count - 1)`, several at a time, for calls that wait on other nodes.
inline void FanOut(size_t count, absl::FunctionRef<void(size_t)> call) {
  constexpr size_t kMaxThreads = 256;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) call(i);
  };
  std::vector<Thread> others;
  while (others.size() + 1 < std::min(count, kMaxThreads)) others.emplace_back(work);
  work();
}

}  // namespace ptc
