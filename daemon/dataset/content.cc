#include "daemon/dataset/content.h"

#include <algorithm>

namespace ptc::dataset {

void Content::Append(std::string_view bytes) {
  const int64_t begin = std::ssize(own_);
  own_.append(bytes);
  Append(kOwn, {begin, std::ssize(own_)});
}

void Content::Append(int file, ByteRange range) {
  if (range.size() == 0) return;
  const bool continues =
      !segments_.empty() && segments_.back().file == file &&
      segments_.back().source_offset + (size_ - segments_.back().begin) == range.begin;
  if (!continues) segments_.push_back({size_, file, range.begin});
  size_ += range.size();
}

int64_t Content::memory_bytes() const {
  return static_cast<int64_t>(sizeof(*this) + segments_.capacity() * sizeof(Segment) +
                              own_.capacity());
}

std::vector<SourceRead> Content::Resolve(int64_t offset, absl::Span<char> out) const {
  std::vector<SourceRead> reads;
  for (auto next = std::ranges::upper_bound(segments_, offset, {}, &Segment::begin); !out.empty();
       ++next) {
    const Segment& segment = *std::prev(next);
    const int64_t end = next == segments_.end() ? size_ : next->begin;
    const absl::Span<char> piece = out.subspan(0, end - offset);
    const int64_t from = segment.source_offset + (offset - segment.begin);
    if (segment.file == kOwn) {
      own_.copy(piece.data(), piece.size(), from);
    } else {
      reads.push_back({segment.file, from, piece});
    }
    out.remove_prefix(piece.size());
    offset = end;
    if (out.empty()) break;
  }
  return reads;
}

}  // namespace ptc::dataset
