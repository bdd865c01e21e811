#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace ptc::dataset {

// Buffers that are used again and again, since touching new memory costs more than filling it.
// The pool grows to the most that were in use at once, and outlives them. Thread-safe.
class BufferPool {
 public:
  static constexpr int64_t kBufferBytes = 1 << 20;

  // Page-aligned, with any content.
  std::shared_ptr<char> Take();

 private:
  // The kernel looks up a reply's memory anew for each 4 KiB, which is quicker in a huge page.
  static constexpr int64_t kSlabBytes = 2 << 20;
  struct alignas(kSlabBytes) Slab : std::array<char, kSlabBytes> {};

  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Slab>> slabs_ ABSL_GUARDED_BY(mutex_);
  // The last is the likeliest to be in the processor's cache.
  std::vector<char*> free_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc::dataset
