#pragma once

#include <fuse_lowlevel.h>

#include <cstdint>
#include <ctime>
#include <memory>
#include <string>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "fuse/direct_io.h"
#include "fuse/inode_table.h"
#include "fuse/tree.h"

namespace ptc::fuse {

// Answers the kernel's requests from a tree. Thread-safe.
class Operations {
 public:
  Operations(DirectoryPtr root, PageCache page_cache);

  // For a session whose user data is an Operations.
  static fuse_lowlevel_ops Table();
#ifdef PTC_FUSE_AMENDS_INIT
  static fuse_custom_io DeviceIo();
#endif

 private:
  using Handle = std::variant<std::unique_ptr<Reader>, Listing>;

  void Lookup(fuse_req_t request, fuse_ino_t parent, const char* name);
  void Forget(fuse_req_t request, fuse_ino_t inode, uint64_t lookups);
  void GetAttributes(fuse_req_t request, fuse_ino_t inode, fuse_file_info* info);
  void ReadLink(fuse_req_t request, fuse_ino_t inode);
  void Open(fuse_req_t request, fuse_ino_t inode, fuse_file_info* info);
  void Read(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset, fuse_file_info* info);
  void OpenDirectory(fuse_req_t request, fuse_ino_t inode, fuse_file_info* info);
  void ReadDirectory(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset,
                     fuse_file_info* info);
  void Release(fuse_req_t request, fuse_ino_t inode, fuse_file_info* info);

  struct stat AttributesOf(const Node& node) const;
  void ReplyOpen(fuse_req_t request, Handle handle, fuse_file_info* info);
  std::shared_ptr<Handle> FindHandle(uint64_t number);
  void CloseHandle(uint64_t number);
  void Fail(fuse_req_t request, const std::string& path, const absl::Status& status);

  const std::time_t started_ = std::time(nullptr);
  InodeTable inodes_;
  DirectIo direct_io_;

  absl::Mutex mutex_;
  // Owned here, since files that are open at an unmount are never released.
  absl::flat_hash_map<uint64_t, std::shared_ptr<Handle>> handles_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_handle_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string last_failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc::fuse
