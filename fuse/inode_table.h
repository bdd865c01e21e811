#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "fuse/tree.h"

namespace ptc::fuse {

// The nodes that the kernel knows, by inode number. Numbers are never reused. Thread-safe.
class InodeTable {
 public:
  static constexpr uint64_t kRoot = 1;

  explicit InodeTable(DirectoryPtr root);

  // Counts a lookup of `name` in `parent`. A name keeps its number, and its first node, while it
  // is remembered and its version stays the same.
  uint64_t Remember(uint64_t parent, const std::string& name, Node node);
  void Forget(uint64_t inode, uint64_t lookups);

  // `inode` is remembered.
  std::shared_ptr<const Node> Find(uint64_t inode) const;
  // For messages.
  std::string PathOf(uint64_t inode) const;

 private:
  // The parent, the name and the version.
  using Key = std::tuple<uint64_t, std::string, std::string>;
  struct Inode {
    Key key;
    std::shared_ptr<const Node> node;
    uint64_t lookups = 0;
  };

  mutable absl::Mutex mutex_;
  uint64_t next_ ABSL_GUARDED_BY(mutex_) = kRoot + 1;
  absl::flat_hash_map<Key, uint64_t> numbers_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, Inode> inodes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ptc::fuse
