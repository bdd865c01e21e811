#include "fuse/inode_table.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace ptc::fuse {

InodeTable::InodeTable(DirectoryPtr root) {
  inodes_[kRoot].node = std::make_shared<const Node>(Node{std::move(root)});
}

uint64_t InodeTable::Remember(uint64_t parent, const std::string& name, Node node) {
  Key key(parent, name, node.version);
  const absl::MutexLock lock(&mutex_);
  const auto [number, added] = numbers_.try_emplace(key, next_);
  if (added) inodes_[next_++] = {std::move(key), std::make_shared<const Node>(std::move(node))};
  ++inodes_[number->second].lookups;
  return number->second;
}

void InodeTable::Forget(uint64_t inode, uint64_t lookups) {
  std::shared_ptr<const Node> last;  // Destroyed after the lock is released.
  const absl::MutexLock lock(&mutex_);
  const auto found = inodes_.find(inode);
  if (inode == kRoot || found == inodes_.end()) return;
  found->second.lookups -= lookups;
  if (found->second.lookups > 0) return;
  last = std::move(found->second.node);
  numbers_.erase(found->second.key);
  inodes_.erase(found);
}

std::shared_ptr<const Node> InodeTable::Find(uint64_t inode) const {
  const absl::MutexLock lock(&mutex_);
  return inodes_.at(inode).node;
}

std::string InodeTable::PathOf(uint64_t inode) const {
  const absl::MutexLock lock(&mutex_);
  std::string path;
  for (auto at = inodes_.find(inode); at != inodes_.end() && at->first != kRoot;
       at = inodes_.find(std::get<0>(at->second.key))) {
    path = absl::StrCat("/", std::get<1>(at->second.key), path);
  }
  return path;
}

}  // namespace ptc::fuse
