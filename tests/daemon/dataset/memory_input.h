#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

#include "daemon/dataset/input.h"

namespace ptc::dataset {

// `bytes` outlive it.
class MemoryInput : public Input {
 public:
  MemoryInput(const std::string& path, std::string_view bytes)
      : Input(path, {.size_bytes = std::ssize(bytes)}), bytes_(bytes) {}

  absl::Status ReadAt(int64_t offset, absl::Span<char> out) const override {
    // On a real file this would be reported as a change of the file, and so be hidden.
    if (offset < 0 || offset + std::ssize(out) > size()) std::abort();
    bytes_.copy(out.data(), out.size(), offset);
    return absl::OkStatus();
  }

 private:
  std::string_view bytes_;
};

}  // namespace ptc::dataset
