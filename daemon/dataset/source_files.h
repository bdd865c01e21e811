#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "daemon/dataset/content.h"
#include "daemon/dataset/data_roots.h"
#include "daemon/dataset/lru_cache.h"
#include "ptc/v1/sources.pb.h"

namespace ptc::dataset {

// What the SourceFiles of a node share. Thread-safe.
struct SourceCache {
  SourceCache();

  // By user, path and stamp.
  LruCache<LocalFile> open;
  LruCache<const uint64_t> digests;
};

// This node's copies of registered files, as one user can read them. It gives the bytes that were
// indexed, or an error. A file whose stamp is not the registered one, such as a copy, is hashed
// once. Thread-safe.
class SourceFiles {
 public:
  // `cache` and `stopping`, which ends any hashing, outlive this.
  SourceFiles(DataRoots roots, SourceCache& cache, const std::atomic<bool>& stopping);

  // The caller checks after reading that the file is unchanged.
  absl::StatusOr<std::shared_ptr<LocalFile>> Open(const v1::Source& source);

  // As LocalFile's ReadAll and Announce, for reads that are all from `source`.
  absl::Status Read(const v1::Source& source, absl::Span<const SourceRead> reads,
                    absl::FunctionRef<void()> on_wait);
  void Announce(const v1::Source& source, absl::Span<const SourceRead> reads);

 private:
  absl::StatusOr<uint64_t> DigestOf(const LocalFile& file);
  std::string KeyOf(const std::string& path, const Stamp& stamp) const;

  const DataRoots roots_;
  SourceCache& cache_;
  const std::atomic<bool>& stopping_;
};

}  // namespace ptc::dataset
