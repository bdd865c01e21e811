#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/base/mutex.h"
#include "daemon/record/stored_job.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// The hashes of the blobs that a record refers to.
std::set<std::string> BlobsOf(const v1::JobRecord& job);

// Notes that `rank` attaches in `generation`. False if it has done so before, or a later generation
// has begun.
bool AddAttached(v1::AttachedRecord& attached, int64_t generation, int rank);

// This node's own copy of what the catalog has told it of each job. It lies in the arena's folder,
// so it lasts as long as the blocks that it explains:
//
//   UID.job        a JournalRecord
//   UID.HASH.blob  a spec, a manifest or a dataset's source list
//
// A file that cannot be written is only logged, so that a full arena can still be freed.
// Thread-safe.
class Journal {
 public:
  struct Entry {
    StoredJob job;
    // As in JournalRecord.
    bool registered = false;
    // The blobs that this node should keep of that record have been fetched. Not stored.
    bool complete = false;
  };
  using Shared = std::shared_ptr<const Entry>;

  // `deleted_dir` keeps the records of the last jobs that were deleted, so that an arena without
  // jobs is empty. Fails if a newer release wrote a record.
  static absl::StatusOr<std::unique_ptr<Journal>> Open(std::filesystem::path arena_dir,
                                                       std::filesystem::path deleted_dir);

  // Null if no job of that name is known.
  Shared Find(const std::string& name) const;
  // By name.
  std::map<std::string, Shared> All() const;

  // Enters a job, unless one of that name is known.
  void Add(Entry entry);
  // Does nothing if the job is unknown, or a later record of it is known.
  void Update(Entry entry);
  // Drops a job and its blobs, and remembers that it was deleted.
  void Delete(const v1::JobRecord& job);
  // The last known record of a job that was deleted not long ago.
  std::optional<v1::JobRecord> FindDeleted(const std::string& uid) const;

  // Does nothing if the job is unknown. The blob goes when a record stops referring to it.
  void PutBlob(const std::string& uid, const std::string& hash, const std::string& content);
  bool HasBlob(const std::string& uid, const std::string& hash) const;
  // Null if it is missing or damaged.
  std::optional<std::string> GetBlob(const std::string& uid, const std::string& hash) const;

  // Notes that `ranks` attach here in the record's generation. For each, whether that is new.
  std::vector<bool> MarkAttached(const v1::JobRecord& job, const std::vector<int>& ranks);
  bool HasAttached(const v1::JobRecord& job);

 private:
  struct Job {
    Shared entry;
    v1::AttachedRecord attached;
  };

  Journal(std::filesystem::path dir, std::filesystem::path deleted_dir);

  // Null unless a job with that name and uid is known.
  Job* FindJob(const v1::JobRecord& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::filesystem::path BlobPath(const std::string& uid, const std::string& hash) const;
  void Save(const Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Write(const std::filesystem::path& path, const std::string& content)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::filesystem::path dir_;
  const std::filesystem::path deleted_dir_;
  mutable Mutex mutex_;
  // By name.
  std::map<std::string, Job> jobs_ ABSL_GUARDED_BY(mutex_);
  bool failing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ptc
