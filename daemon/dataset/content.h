#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/types/span.h"
#include "daemon/dataset/input.h"

namespace ptc::dataset {

// Bytes to be read from a source file, given by its place in the source list.
struct SourceRead {
  int file = 0;
  int64_t offset = 0;
  absl::Span<char> out;
};

// A file in the mount: ranges of source files, and a few bytes of our own between them.
class Content {
 public:
  void Append(std::string_view bytes);
  void Append(int file, ByteRange range);

  int64_t size() const { return size_; }
  int64_t memory_bytes() const;

  // Writes our own bytes from `offset` on to their places in `out`, and returns the reads that
  // fill the rest. `out` lies within the content.
  std::vector<SourceRead> Resolve(int64_t offset, absl::Span<char> out) const;

 private:
  static constexpr int kOwn = -1;
  // Reaches to the next segment.
  struct Segment {
    int64_t begin;
    int file;
    int64_t source_offset;
  };

  std::vector<Segment> segments_;
  std::string own_;
  int64_t size_ = 0;
};

}  // namespace ptc::dataset
