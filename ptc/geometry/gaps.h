#pragma once

#include <cstdint>
#include <string>

#include "absl/types/span.h"
#include "ptc/geometry/box.h"
#include "ptc/geometry/shard.h"

namespace ptc {

// Lists missing parts of tensors for a message: the first few in full, the others by count.
class Gaps {
 public:
  // Does nothing if `boxes` is empty.
  void Add(const Tensor& tensor, absl::Span<const Box> boxes);

  bool empty() const { return tensor_count_ == 0; }
  // Such as "'a' [0:4], [8:12]; 'b' [0:2]; and parts of 7 more tensors".
  std::string ToString() const;

 private:
  std::string text_;
  int64_t tensor_count_ = 0;
};

}  // namespace ptc
