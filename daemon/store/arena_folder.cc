#include "daemon/store/arena_folder.h"

#include <sys/stat.h>

#include "daemon/base/files.h"

namespace ptc {

absl::Status ArenaFolder::Ensure() {
  const MutexLock lock(&mutex_);
  struct stat held{};
  struct stat found{};
  if (fstat(lock_.get(), &held) == 0 && stat(path_.c_str(), &found) == 0 &&
      held.st_dev == found.st_dev && held.st_ino == found.st_ino) {
    return absl::OkStatus();
  }
  absl::StatusOr<UniqueFd> claimed = ClaimFolder(path_);
  deletion_ = Deletion{path_, Now(), claimed.status()};
  if (!claimed.ok()) return claimed.status();
  lock_ = *std::move(claimed);
  return absl::OkStatus();
}

void ArenaFolder::Repair(const std::vector<std::shared_ptr<Block>>& blocks) {
  if (!Ensure().ok()) return;
  absl::Status status;
  for (const std::shared_ptr<Block>& block : blocks) status.Update(block->Restore());
  const MutexLock lock(&mutex_);
  if (!blocks.empty()) {
    deletion_ = Deletion{path_, Now(), status};
  } else if (deletion_) {
    deletion_->repair = absl::OkStatus();  // The blocks that failed have been freed since.
  }
}

std::optional<ArenaFolder::Deletion> ArenaFolder::last_deletion() const {
  const MutexLock lock(&mutex_);
  return deletion_;
}

}  // namespace ptc
