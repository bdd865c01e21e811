#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "fuse/tree.h"
#include "proto/unique_fd.h"

struct fuse_buf;  // NOLINT(readability-identifier-naming): libfuse names it.
struct fuse_session;

namespace ptc::fuse {

class Operations;

// kUse is what a kernel before Linux 6.6 gets in any case; see direct_io.h.
enum class PageCache { kBypass, kUse };

// A tree, mounted read-only and served by threads of its own. Only this process's user can enter
// it, unless that is root.
class Mount {
 public:
  // Creates the folder if need be, and clears a mount there whose server has died. Fails with
  // FailedPrecondition if FUSE is not available here, and AlreadyExists if the folder is served.
  static absl::StatusOr<std::unique_ptr<Mount>> Start(const std::filesystem::path& folder,
                                                      DirectoryPtr root,
                                                      PageCache page_cache = PageCache::kBypass);
  // Waits for calls into the tree, and unmounts. Files that are still open fail from then on.
  ~Mount();

 private:
  Mount(DirectoryPtr root, PageCache page_cache);
  void Serve(const UniqueFd& events);
  // Receives a request. One thread at a time keeps trying for a moment if there is none.
  int Poll(fuse_buf& buffer);

  std::unique_ptr<Operations> operations_;
  fuse_session* session_ = nullptr;
  UniqueFd stop_;
  std::atomic<bool> polling_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace ptc::fuse
