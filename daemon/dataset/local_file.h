#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "daemon/dataset/content.h"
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

  // Performs reads that are sorted by offset; small neighbours share a call. `on_wait` is called
  // after each call that seems to have waited for storage.
  absl::Status ReadAll(absl::Span<const SourceRead> reads, absl::FunctionRef<void()> on_wait) const;
  // Has the kernel fetch the bytes of such reads side by side, without waiting for them.
  void Announce(absl::Span<const SourceRead> reads) const;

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

// After this many waits in so many reads, it pays to Announce. Fewer may be the scheduler's doing.
inline int64_t WaitsWhenCold(int64_t reads) { return 3 + reads / 128; }

// FailedPrecondition, with the remedy.
absl::Status SourceChanged(const std::string& path);

}  // namespace ptc::dataset
