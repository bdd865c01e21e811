// What the parsers read from.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace ptc::dataset {

// Half-open.
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const ByteRange&) const = default;
};

// Changes whenever a file's content does.
struct Stamp {
  int64_t size_bytes = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;

  bool operator==(const Stamp&) const = default;
};

// A file as it was when it was opened. Thread-safe.
class Input {
 public:
  Input(std::string path, Stamp stamp) : path_(std::move(path)), stamp_(stamp) {}
  virtual ~Input() = default;

  const std::string& path() const { return path_; }
  const Stamp& stamp() const { return stamp_; }
  int64_t size() const { return stamp_.size_bytes; }

  // Fills all of `out`, or fails.
  virtual absl::Status ReadAt(int64_t offset, absl::Span<char> out) const = 0;
  // Returns less only where the file ends.
  absl::StatusOr<std::string> ReadUpTo(int64_t offset, int64_t size_bytes) const;

  // InvalidArgument: "PATH, byte OFFSET: PROBLEM".
  absl::Status ErrorAt(int64_t offset, const std::string& problem) const;
  // InvalidArgument: "PATH, line N: PROBLEM", for the line that holds `offset`.
  absl::Status ErrorInLine(int64_t offset, const std::string& problem) const;
  // The file ends within `what`, which begins at `offset`.
  absl::Status Truncated(int64_t offset, const std::string& what) const;

 private:
  std::string path_;
  Stamp stamp_;
};

// A buffer for reading an input from front to back.
class Window {
 public:
  explicit Window(const Input& input, int64_t read_bytes = 256 << 10)
      : input_(input), read_bytes_(read_bytes) {}

  // The bytes from `offset` on: at least `least` unless the file ends. Valid until the next call.
  absl::StatusOr<std::string_view> At(int64_t offset, int64_t least);

 private:
  const Input& input_;
  int64_t read_bytes_;
  ByteRange held_;
  std::vector<char> buffer_;
};

static_assert(std::endian::native == std::endian::little);

// The little-endian integer at `offset`, which need not be aligned.
template <typename Integer>
Integer LoadAt(std::string_view bytes, size_t offset) {
  Integer value;
  std::memcpy(&value, bytes.data() + offset, sizeof(value));
  return value;
}

template <typename Integer>
void AppendInteger(std::string& bytes, Integer value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

}  // namespace ptc::dataset
