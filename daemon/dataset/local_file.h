#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "daemon/dataset/input.h"
#include "proto/unique_fd.h"

namespace ptc::dataset {

// A regular file of this node. Thread-safe.
class LocalFile : public Input {
 public:
  static constexpr int64_t kDigestBlockBytes = 256 << 10;

  // Takes the open file; `path` is for messages.
  static absl::StatusOr<std::shared_ptr<LocalFile>> Adopt(UniqueFd fd, const std::string& path);

  absl::Status ReadAt(int64_t offset, absl::Span<char> out) const override;

  // Fails if the stamp has changed. Success after a read proves that it gave the stamp's bytes.
  absl::Status CheckUnchanged() const;

  // The digest of a file is the sum of those of its pieces, which begin at multiples of
  // kDigestBlockBytes. Holes are not read.
  absl::StatusOr<uint64_t> Digest(ByteRange piece) const;

 private:
  LocalFile(UniqueFd fd, const std::string& path, Stamp stamp)
      : Input(path, stamp), fd_(std::move(fd)) {}

  UniqueFd fd_;
};

// FailedPrecondition, with the remedy.
absl::Status SourceChanged(const std::string& path);

}  // namespace ptc::dataset
