#include "daemon/dataset/input.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "ptc/status.h"

namespace ptc::dataset {

absl::StatusOr<std::string> Input::ReadUpTo(int64_t offset, int64_t size_bytes) const {
  if (offset >= size()) return std::string();
  std::string bytes(std::min(size_bytes, size() - offset), '\0');
  PTC_RETURN_IF_ERROR(ReadAt(offset, absl::MakeSpan(bytes)));
  return bytes;
}

absl::Status Input::ErrorAt(int64_t offset, const std::string& problem) const {
  return absl::InvalidArgumentError(absl::StrFormat("%s, byte %d: %s", path_, offset, problem));
}

absl::Status Input::ErrorInLine(int64_t offset, const std::string& problem) const {
  Window window(*this);
  int64_t line = 1;
  char previous = 0;
  for (int64_t at = 0; at < std::min(offset, size());) {
    PTC_ASSIGN_OR_RETURN(const std::string_view bytes, window.At(at, 1));
    for (const char byte : bytes.substr(0, offset - at)) {
      if (byte == '\r' || (byte == '\n' && previous != '\r')) ++line;
      previous = byte;
    }
    at += std::ssize(bytes);
  }
  return absl::InvalidArgumentError(absl::StrFormat("%s, line %d: %s", path_, line, problem));
}

absl::Status Input::Truncated(int64_t offset, const std::string& what) const {
  return ErrorAt(offset, absl::StrFormat("the file is truncated: it ends at byte %d, within %s. "
                                         "Copy or write it again",
                                         size(), what));
}

absl::StatusOr<std::string_view> Window::At(int64_t offset, int64_t least) {
  if (offset >= input_.size()) return std::string_view();
  const int64_t left = input_.size() - offset;
  if (offset < held_.begin || offset + std::min(least, left) > held_.end) {
    const int64_t size = std::min(std::max(least, read_bytes_), left);
    if (buffer_.size() < size) buffer_.resize(size);
    held_ = {};
    PTC_RETURN_IF_ERROR(input_.ReadAt(offset, absl::MakeSpan(buffer_.data(), size)));
    held_ = {offset, offset + size};
  }
  return std::string_view(buffer_.data() + (offset - held_.begin), held_.end - offset);
}

}  // namespace ptc::dataset
