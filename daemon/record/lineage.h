// Which of two versions of a job's record is the later one. No I/O.
//
// Revisions cannot tell: restoring the catalog from a backup turns them back, and they then rise
// again. So records are compared by what only ever grows in them.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "daemon/record/stored_job.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// How many generation numbers are left out after a restore, since a node that is down may know of
// more generations than the one that writes the record back.
inline constexpr int64_t kGenerationsSkipped = 1000;

enum class Lineage {
  // The catalog's record is the one that the node knew, or a later one.
  kCurrent,
  // The catalog has been restored, and lacks some of what the node knew.
  kOutdated,
  // The catalog has been restored, and its record has since overtaken the one that the node knew.
  kOvertaken,
  // The catalog has been restored, and each record has a generation or a step that the other lacks.
  kDiverged,
};
// `found` was read from the catalog after the node knew `known`. Both have one uid.
Lineage Compare(const StoredJob& known, const StoredJob& found);

// Marks `after` as the successor of `before`. Fails with Internal if it would pass for an earlier
// version, since nodes would then undo the edit.
absl::Status CountEdit(const v1::JobRecord& before, v1::JobRecord& after);
// Gives a generation that has just been opened its random id.
void NameGeneration(v1::JobRecord& job);

// Whether `job` has been through the generation of `other`, and through all that it committed.
bool HasPassed(const v1::JobRecord& job, const v1::JobRecord& other);

// Whether the two records mean different generations by one number.
bool DisagreeOn(const v1::JobRecord& a, const v1::JobRecord& b, int64_t generation);

// Makes `job` fit to replace `other`: it comes later in order, and will not give out a number that
// either has.
void Supersede(v1::JobRecord& job, const v1::JobRecord& other);

// Adds to the generation's recovery note that the record was written back, unless it says so.
void NoteRestore(v1::JobRecord& job);

}  // namespace ptc
