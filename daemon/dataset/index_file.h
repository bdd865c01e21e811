// The file in which a node keeps where a dataset's samples are. It is read as needed, and
// never held in memory. All integers are little-endian.
//
//   header   "PTCINDEX", u64 version, u64 number of entries, u64 XXH3 of the source list
//   entries  one for each sample of a scanned file, in order: u48 begin, u16 tag, u40 size, and a
//            u24 check of these and the entry's number
//   sources  the serialised source list, to the end of the file
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "daemon/dataset/format.h"
#include "daemon/dataset/local_file.h"
#include "proto/unique_fd.h"

namespace ptc::dataset {

// Entries on their way into an index, in a file without a name. Not thread-safe.
class EntrySpool {
 public:
  static absl::StatusOr<EntrySpool> Create(const std::filesystem::path& folder);

  absl::Status Add(ByteRange range, uint16_t tag);
  absl::Status Flush();
  int64_t size() const { return size_; }

 private:
  friend class IndexFile;
  explicit EntrySpool(UniqueFd fd) : fd_(std::move(fd)) {}

  UniqueFd fd_;
  std::string buffer_;
  int64_t size_ = 0;
};

// Thread-safe.
class IndexFile {
 public:
  // Consecutive entries of a flushed spool.
  struct Run {
    const EntrySpool* spool = nullptr;
    int64_t first = 0;
    int64_t count = 0;
  };

  struct Query {
    int64_t entry = 0;
    Sample* sample = nullptr;
  };

  // The file appears whole or not at all. `check` is called now and then, and may end the work.
  static absl::Status Write(const std::filesystem::path& path, absl::Span<const Run> runs,
                            const std::string& sources, absl::FunctionRef<absl::Status()> check);
  // Fails if the file is absent, damaged or of another version; it can then be written again.
  static absl::StatusOr<std::shared_ptr<const IndexFile>> Open(const std::filesystem::path& path);
  // Deletes the indexes in `folder` that have not been opened for long, and unfinished ones.
  static void RemoveStale(const std::filesystem::path& folder);

  // Sets each sample's range and tag. Fails with DataLoss if an entry is damaged.
  absl::Status Find(std::vector<Query> queries) const;
  absl::StatusOr<std::string> ReadSources() const;

 private:
  IndexFile(std::shared_ptr<LocalFile> file, int64_t entries, uint64_t sources_hash)
      : file_(std::move(file)), entries_(entries), sources_hash_(sources_hash) {}

  std::shared_ptr<LocalFile> file_;
  int64_t entries_;
  uint64_t sources_hash_;
};

}  // namespace ptc::dataset
