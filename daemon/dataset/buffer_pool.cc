#include "daemon/dataset/buffer_pool.h"

#include <sys/mman.h>

namespace ptc::dataset {

std::shared_ptr<char> BufferPool::Take() {
  const absl::MutexLock lock(&mutex_);
  if (free_.empty()) {
    char* slab = slabs_.emplace_back(std::make_unique_for_overwrite<Slab>())->data();
    madvise(slab, kSlabBytes, MADV_HUGEPAGE);
    for (int64_t at = 0; at < kSlabBytes; at += kBufferBytes) free_.push_back(slab + at);
  }
  char* buffer = free_.back();
  free_.pop_back();
  return {buffer, [this](char* used) {
            const absl::MutexLock lock(&mutex_);
            free_.push_back(used);
          }};
}

}  // namespace ptc::dataset
