// Copies of a box between two buffers that lay it out differently.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ptc/geometry/box.h"

namespace ptc {

// Where the elements of `box` are in a buffer.
struct View {
  Box box;
  // Of the box's first element.
  int64_t offset_bytes = 0;
  Dims strides_bytes;
};

// `box`, packed row-major at `offset_bytes`.
View PackedView(const Box& box, int element_bytes, int64_t offset_bytes = 0);

// Copies one run of bytes for each index in `counts`; with no counts, once.
struct Copy {
  int64_t source_offset_bytes = 0;
  int64_t target_offset_bytes = 0;
  int64_t run_bytes = 0;
  Dims counts;
  Dims source_strides_bytes;
  Dims target_strides_bytes;
};

// The copy of `box`, which is not empty and lies in both views, with the longest possible runs.
Copy MakeCopy(const View& source, const View& target, const Box& box, int element_bytes);

// The buffers do not overlap.
void RunCopy(const Copy& copy, const std::byte* source, std::byte* target);

}  // namespace ptc
