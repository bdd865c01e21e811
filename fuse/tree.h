// A read-only tree of files, computed on demand. All of it is called from many threads.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace ptc::fuse {

// Bytes that stay valid for as long as `owner` is held.
struct Loan {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};
using Loans = std::vector<Loan>;

// An open file.
class Reader {
 public:
  virtual ~Reader() = default;
  // Fills all of `out`, which lies within the file.
  virtual absl::Status Read(int64_t offset, absl::Span<char> out) = 0;
  // Asked first, to save a copy: a range of the file in a few pieces, or none to have it Read.
  virtual absl::StatusOr<Loans> Lend(int64_t /*offset*/, int64_t /*size*/) { return Loans(); }
};

// Bytes that never change, so the kernel may keep them. A File lives as long as the kernel
// remembers its name: what takes much memory belongs in the Reader.
struct File {
  int64_t size = 0;
  std::function<absl::StatusOr<std::unique_ptr<Reader>>()> open;
};

struct Link {
  std::string target;
};

class Directory;
using DirectoryPtr = std::shared_ptr<const Directory>;

// What a name stands for.
struct Node {
  std::variant<DirectoryPtr, File, Link> value;
  // Empty if the name always stands for this node, which lets the kernel skip later lookups.
  // Otherwise every use of the name is looked up, and another version is another inode.
  std::string version;
  // Of a directory that no one else may enter.
  std::optional<uid_t> owner;
};

enum class Kind { kDirectory, kFile, kLink };

struct Entry {
  std::string name;
  Kind kind = Kind::kDirectory;
};

// A directory's entries at one moment. They are made one at a time, so there may be any number.
struct Listing {
  int64_t size = 0;
  std::function<Entry(int64_t)> at;
};

class Directory {
 public:
  virtual ~Directory() = default;
  // NotFound means that there is no such name, and is never cached. Any other failure in the
  // tree is logged. Readers see Aborted as ESTALE, ResourceExhausted as EBUSY, and the rest as EIO.
  virtual absl::StatusOr<Node> Lookup(const std::string& name) const = 0;
  virtual absl::StatusOr<Listing> List() const = 0;
};

// What Lookup returns for an unknown name.
absl::Status NoSuchEntry();

Listing ListingOf(std::vector<Entry> entries);
File FileOf(std::string bytes);
DirectoryPtr DirectoryOf(std::map<std::string, Node> children);
Kind KindOf(const Node& node);

}  // namespace ptc::fuse
