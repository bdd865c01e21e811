#pragma once

#include <cstddef>
#include <vector>

#include "ptc/geometry/strided_copy.h"

namespace ptc::client {

// Copies in host memory, none of which overlaps another's target. One core cannot fill the memory
// bus, so a large batch runs on a few of this rank's share of the cores.
class CopyBatch {
 public:
  void Add(Copy copy, const std::byte* source, std::byte* target);
  void Run() const;

 private:
  struct Task {
    Copy copy;
    const std::byte* source;
    std::byte* target;
  };

  std::vector<Task> tasks_;
  int64_t size_bytes_ = 0;
};

}  // namespace ptc::client
