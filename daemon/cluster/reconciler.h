#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/base/mutex.h"
#include "daemon/catalog/catalog.h"
#include "daemon/cluster/journal.h"
#include "daemon/cluster/membership.h"
#include "daemon/record/stored_job.h"

namespace ptc {

// Reads jobs' records so that a catalog that was restored from a backup cannot turn them back.
//
// Each record is checked against the journal, and entered there, before the node acts on it. If the
// catalog has lost a write, a job or a deletion, the node repeats it and reads again. If the job
// has meanwhile gone on from the backup, it has two histories. That is a conflict: the node keeps
// the record that it knew, and with it the job's memory, until a user chooses. Thread-safe.
class Reconciler {
 public:
  // All three outlive it.
  Reconciler(Catalog& catalog, Journal& journal, const Membership& membership, std::string node);

  absl::StatusOr<std::optional<StoredJob>> Get(const std::string& name);
  absl::StatusOr<JobListing> List();
  // The record that a watch has brought, if it plainly follows the one that is known. Null if it
  // takes a Get to tell.
  std::optional<StoredJob> TakeWatched(const Catalog::Entry& entry);
  // Enters a record that this node has just written, or found to be current.
  void Remember(const StoredJob& stored);

  // Describes the job's conflict as of its last read. Empty if it has none.
  std::string FindConflict(const std::string& name) const;
  // Fails with FailedPrecondition if there is one.
  absl::Status CheckNoConflict(const std::string& name) const;
  // Ends a conflict on all nodes, in favour of this node's history or the catalog's. If both are of
  // one job, it opens a new generation in the chosen one. False if the catalog's record changed
  // meanwhile, so that nothing was done.
  absl::StatusOr<bool> Resolve(const std::string& name, bool keep_own);

 private:
  struct Verdict {
    // The catalog has changed, and has to be read again.
    bool again = false;
    std::optional<StoredJob> job;
  };

  // As DecodeRecord.
  absl::StatusOr<std::optional<StoredJob>> Decode(const Catalog::Entry& entry);
  absl::StatusOr<std::optional<StoredJob>> Read(const std::string& name);
  // `known` is what the journal had before `found` was read.
  absl::StatusOr<Verdict> Judge(const std::string& name, const Journal::Shared& known,
                                std::optional<StoredJob> found);
  absl::StatusOr<Verdict> JudgeMissing(const Journal::Entry& known,
                                       const std::optional<StoredJob>& other);
  Verdict Hold(const StoredJob& known, const StoredJob& found);

  // Both do nothing if the catalog no longer holds `found` under the job's name.
  absl::StatusOr<Verdict> WriteBack(v1::JobRecord job, const v1::JobRecord& earlier,
                                    const std::optional<StoredJob>& found);
  absl::StatusOr<Verdict> DeleteAgain(const StoredJob& found);
  // False if the catalog no longer holds `found`. Also deletes the job `deleted_uid`, if given.
  absl::StatusOr<bool> Replace(const v1::JobRecord& job, const std::optional<StoredJob>& found,
                               const std::string& deleted_uid = "");

  // Whether the catalog now has the job's CreatedKey, which older daemons do not write. A failure
  // is no error, since a catalog that refuses writes must stay readable.
  bool Register(const StoredJob& stored);
  absl::Status FetchBlobs(const v1::JobRecord& job);
  absl::Status WriteBackBlobs(const v1::JobRecord& job);

  Catalog& catalog_;
  Journal& journal_;
  const Membership& membership_;
  const std::string node_;
  mutable Mutex mutex_;
  // Their descriptions, by the job's name.
  std::map<std::string, std::string> conflicts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
