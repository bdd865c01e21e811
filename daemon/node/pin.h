#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/node/local_job.h"
#include "daemon/node/node.h"
#include "daemon/store/store.h"

namespace ptc {

// Keeps a snapshot and its manifest on all its holders, and what this node fetches of it, while the
// job goes on. It is an entry in the job's record, and ends at the latest when this node dies.
//
// All readers of a snapshot share one entry, so that the record does not grow with their number.
// Their nodes have leased keys beside the record. The entry names one of those nodes, because older
// daemons drop a pin whose node is dead. When that one is done or dies, the entry passes to
// another.
class Pin {
 public:
  // How many different snapshots of a job readers may pin at a time.
  static constexpr int kMaxRead = 2;

  // Pins the snapshot `id`, or the latest. Fails with NotFound if the job no longer keeps it, and
  // with ResourceExhausted beyond kMaxRead.
  static absl::StatusOr<std::unique_ptr<Pin>> Take(const Node& node, std::shared_ptr<LocalJob> job,
                                                   std::optional<SnapshotId> id,
                                                   v1::PinRecord::Purpose purpose);
  // Pins a snapshot that is about to be read from files, so that its holders keep their blocks
  // until it commits. With generation 0, it gets a number that nothing else has or will have.
  static absl::StatusOr<std::unique_ptr<Pin>> Reserve(const Node& node,
                                                      std::shared_ptr<LocalJob> job,
                                                      const v1::SnapshotRecord& snapshot);
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  // Writes to the catalog. If that fails, DropStalePins does it later.
  ~Pin();

  const std::string& id() const { return record_.id(); }
  const v1::SnapshotRecord& snapshot() const { return record_.snapshot(); }

 private:
  Pin(const Node& node, std::shared_ptr<LocalJob> job, v1::PinRecord::Purpose purpose);

  // Makes it stand for the entry `id`, before that is written; for none if `id` is empty.
  void Hold(const std::string& id);
  // Adds it to the record, for the snapshot that `record_` names.
  absl::Status AddTo(JobCatalog::Edit& edit);

  const Node& node_;
  const std::shared_ptr<LocalJob> job_;
  v1::PinRecord record_;
};

// Takes out of the job's record the pins of dead nodes, and this node's that no Pin stands for. One
// that other nodes read by passes to one of them instead.
absl::Status DropStalePins(const Node& node, LocalJob& job);
// Whether `record` has any. Reads nothing.
bool HasStalePins(const Node& node, const LocalJob& job, const v1::JobRecord& record);

}  // namespace ptc
