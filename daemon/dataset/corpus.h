#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/dataset/format.h"
#include "daemon/dataset/index_file.h"
#include "daemon/dataset/source_files.h"

namespace ptc::dataset {

// What all corpora of a node share. It outlives them.
struct Storage {
  std::filesystem::path index_dir;
  SourceFiles& files;
  const std::atomic<bool>& stopping;
};

// The samples of one source list, by number. Thread-safe.
class Corpus {
 public:
  // Takes a serialised source list, and reads no file yet.
  static absl::StatusOr<std::shared_ptr<Corpus>> Create(const std::string& sources,
                                                        const Storage& storage);

  const v1::Sources& sources() const { return sources_; }
  const Format& format() const { return format_; }

  // Builds the index first, if this node has none or a damaged one.
  absl::StatusOr<std::vector<Sample>> Locate(absl::Span<const int64_t> numbers);
  absl::Status Read(std::vector<SourceRead> reads);
  // Reads through this corpus, which outlives the result.
  InputPtr Open(int file);

 private:
  Corpus(v1::Sources sources, const Format& format, const Storage& storage);
  absl::StatusOr<std::vector<Sample>> LocateIn(const IndexFile* index,
                                               absl::Span<const int64_t> numbers) const;
  absl::StatusOr<std::shared_ptr<const IndexFile>> Index(const IndexFile* damaged);

  const v1::Sources sources_;
  const Format& format_;
  const Storage& storage_;
  // For each file and one more: the samples, and the index entries, of the files before it.
  std::vector<int64_t> first_sample_ = {0};
  std::vector<int64_t> first_entry_ = {0};

  absl::Mutex mutex_;
  std::shared_ptr<const IndexFile> index_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc::dataset
