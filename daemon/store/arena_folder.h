#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "daemon/base/mutex.h"
#include "daemon/store/block.h"
#include "proto/unique_fd.h"

namespace ptc {

// The folder of an arena's blocks. It may be deleted under a running daemon: by default logind does
// that to an ordinary user's shared memory at logout. The daemon still has the blocks mapped, so it
// can make all files again. Thread-safe.
class ArenaFolder {
 public:
  struct Deletion {
    std::filesystem::path path;
    // When files were last found missing.
    Instant time;
    // Of the last attempt to make them again.
    absl::Status repair;
  };

  // `lock` is from ClaimFolder.
  ArenaFolder(std::filesystem::path path, UniqueFd lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}

  const std::filesystem::path& path() const { return path_; }
  // Makes and claims the folder again if it is gone.
  absl::Status Ensure();
  // The same, and restores the files of these blocks, which are Deleted.
  void Repair(const std::vector<std::shared_ptr<Block>>& blocks);
  // Null if nothing was ever missing.
  std::optional<Deletion> last_deletion() const;

 private:
  const std::filesystem::path path_;
  mutable Mutex mutex_;
  UniqueFd lock_ ABSL_GUARDED_BY(mutex_);
  std::optional<Deletion> deletion_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc
