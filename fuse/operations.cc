#include "fuse/operations.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc::fuse {
namespace {

constexpr double kForeverSeconds = 365 * 86400.0;
// Tools such as cp read in pieces of st_blksize.
constexpr int kPreferredReadBytes = 1 << 20;
// What libfuse itself lists for an entry that has not been looked up.
constexpr ino_t kUnknownInode = 0xffffffff;

mode_t ModeOf(Kind kind) {
  if (kind == Kind::kFile) return S_IFREG | 0444;
  return kind == Kind::kLink ? S_IFLNK | 0777 : S_IFDIR | 0555;
}

int ErrorNumberOf(const absl::Status& status) {
  if (absl::IsAborted(status)) return ESTALE;
  return absl::IsResourceExhausted(status) ? EBUSY : EIO;
}

// Aligned, since the kernel copies a reply page by page.
absl::Span<char> ThreadBuffer(size_t size) {
  constexpr size_t kPageBytes = 4096;
  thread_local std::vector<char> storage;
  if (storage.size() < size + kPageBytes) storage.resize(size + kPageBytes);
  void* begin = storage.data();
  size_t space = storage.size();
  return {static_cast<char*>(std::align(kPageBytes, size, begin, space)), size};
}

// The result is valid until this thread's next call.
absl::StatusOr<Loans> LendOrRead(Reader& reader, int64_t offset, size_t size) {
  PTC_ASSIGN_OR_RETURN(Loans loans, reader.Lend(offset, static_cast<int64_t>(size)));
  if (!loans.empty()) return loans;
  const absl::Span<char> buffer = ThreadBuffer(size);
  PTC_RETURN_IF_ERROR(reader.Read(offset, buffer));
  return Loans{{.bytes = {buffer.data(), size}}};
}

template <auto kMethod, typename... Arguments>
void Call(fuse_req_t request, Arguments... arguments) {
  (static_cast<Operations*>(fuse_req_userdata(request))->*kMethod)(request, arguments...);
}

}  // namespace

Operations::Operations(DirectoryPtr root, PageCache page_cache)
    : inodes_(std::move(root)), direct_io_(page_cache) {}

fuse_lowlevel_ops Operations::Table() {
  fuse_lowlevel_ops table = {};
  table.init = [](void* self, fuse_conn_info* connection) {
    static_cast<Operations*>(self)->direct_io_.Negotiate(*connection);
    // Content never changes, and requests carry no data worth splicing.
    connection->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_SPLICE_READ);
    // The default of 12 would stall read-ahead for a node's many loader processes.
    connection->max_background = 128;
  };
  table.lookup = Call<&Operations::Lookup>;
  table.forget = Call<&Operations::Forget>;
  table.getattr = Call<&Operations::GetAttributes>;
  table.readlink = Call<&Operations::ReadLink>;
  table.open = Call<&Operations::Open>;
  table.read = Call<&Operations::Read>;
  table.release = Call<&Operations::Release>;
  table.opendir = Call<&Operations::OpenDirectory>;
  table.readdir = Call<&Operations::ReadDirectory>;
  table.releasedir = Call<&Operations::Release>;
  return table;
}

#ifdef PTC_FUSE_AMENDS_INIT
fuse_custom_io Operations::DeviceIo() {
  fuse_custom_io io = {};
  io.read = [](int device, void* buffer, size_t size, void* self) {
    const ssize_t count = read(device, buffer, size);
    if (count > 0) {
      static_cast<Operations*>(self)->direct_io_.NoteRequest(
          absl::MakeSpan(static_cast<char*>(buffer), count));
    }
    return count;
  };
  io.writev = [](int device, iovec* pieces, int count, void* self) {
    static_cast<Operations*>(self)->direct_io_.AmendReply(absl::MakeSpan(pieces, count));
    return writev(device, pieces, count);
  };
  return io;
}
#endif

struct stat Operations::AttributesOf(const Node& node) const {
  struct stat attributes = {};
  attributes.st_mode = ModeOf(KindOf(node));
  attributes.st_nlink = 1;
  attributes.st_uid = geteuid();
  attributes.st_gid = getegid();
  // The mount of any user but root is closed to all others already.
  if (node.owner && attributes.st_uid == 0) {
    attributes.st_uid = *node.owner;
    attributes.st_mode &= ~(S_IRWXG | S_IRWXO);
  }
  attributes.st_atime = attributes.st_mtime = attributes.st_ctime = started_;
  attributes.st_blksize = kPreferredReadBytes;
  if (const auto* file = std::get_if<File>(&node.value)) attributes.st_size = file->size;
  if (const auto* link = std::get_if<Link>(&node.value)) {
    attributes.st_size = std::ssize(link->target);
  }
  // With fewer blocks, cp and tar would take the file for a sparse one.
  attributes.st_blocks = (attributes.st_size + 511) / 512;
  return attributes;
}

void Operations::Lookup(fuse_req_t request, fuse_ino_t parent, const char* name) {
  absl::StatusOr<Node> node = std::get<DirectoryPtr>(inodes_.Find(parent)->value)->Lookup(name);
  if (absl::IsNotFound(node.status())) {
    fuse_reply_err(request, ENOENT);
    return;
  }
  if (!node.ok()) {
    Fail(request, absl::StrCat(inodes_.PathOf(parent), "/", name), node.status());
    return;
  }
  fuse_entry_param entry = {};
  entry.attr = AttributesOf(*node);
  entry.attr_timeout = kForeverSeconds;
  entry.entry_timeout = node->version.empty() ? kForeverSeconds : 0;
  entry.ino = entry.attr.st_ino = inodes_.Remember(parent, name, *std::move(node));
  if (fuse_reply_entry(request, &entry) != 0) inodes_.Forget(entry.ino, 1);
}

void Operations::Forget(fuse_req_t request, fuse_ino_t inode, uint64_t lookups) {
  inodes_.Forget(inode, lookups);
  fuse_reply_none(request);
}

void Operations::GetAttributes(fuse_req_t request, fuse_ino_t inode, fuse_file_info*) {
  struct stat attributes = AttributesOf(*inodes_.Find(inode));
  attributes.st_ino = inode;
  fuse_reply_attr(request, &attributes, kForeverSeconds);
}

void Operations::ReadLink(fuse_req_t request, fuse_ino_t inode) {
  fuse_reply_readlink(request, std::get<Link>(inodes_.Find(inode)->value).target.c_str());
}

void Operations::Open(fuse_req_t request, fuse_ino_t inode, fuse_file_info* info) {
  absl::StatusOr<std::unique_ptr<Reader>> reader =
      std::get<File>(inodes_.Find(inode)->value).open();
  if (!reader.ok()) {
    Fail(request, inodes_.PathOf(inode), reader.status());
    return;
  }
  info->keep_cache = 1;
  info->direct_io = direct_io_.enabled();
  ReplyOpen(request, *std::move(reader), info);
}

void Operations::Read(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset,
                      fuse_file_info* info) {
  const int64_t left = std::get<File>(inodes_.Find(inode)->value).size - offset;
  if (left <= 0) {
    fuse_reply_buf(request, nullptr, 0);
    return;
  }
  size = std::min<size_t>(size, left);
  const std::shared_ptr<Handle> handle = FindHandle(info->fh);
  const absl::StatusOr<Loans> loans =
      LendOrRead(*std::get<std::unique_ptr<Reader>>(*handle), offset, size);
  if (!loans.ok()) {
    Fail(request, inodes_.PathOf(inode), loans.status());
    return;
  }
  std::vector<iovec> pieces;
  pieces.reserve(loans->size());
  for (const Loan& loan : *loans) {
    pieces.push_back({const_cast<char*>(loan.bytes.data()), loan.bytes.size()});
  }
  fuse_reply_iov(request, pieces.data(), static_cast<int>(pieces.size()));
}

void Operations::OpenDirectory(fuse_req_t request, fuse_ino_t inode, fuse_file_info* info) {
  absl::StatusOr<Listing> listing = std::get<DirectoryPtr>(inodes_.Find(inode)->value)->List();
  if (listing.ok()) {
    ReplyOpen(request, *std::move(listing), info);
  } else {
    Fail(request, inodes_.PathOf(inode), listing.status());
  }
}

void Operations::ReadDirectory(fuse_req_t request, fuse_ino_t, size_t size, off_t offset,
                               fuse_file_info* info) {
  const std::shared_ptr<Handle> handle = FindHandle(info->fh);
  const Listing& listing = std::get<Listing>(*handle);
  std::vector<char> buffer(size);
  size_t used = 0;
  for (int64_t at = std::max<int64_t>(offset, 0); at < listing.size + 2; ++at) {
    const Entry entry = at < 2 ? Entry{at == 0 ? "." : ".."} : listing.at(at - 2);
    struct stat attributes = {};
    attributes.st_ino = kUnknownInode;
    attributes.st_mode = ModeOf(entry.kind);
    const size_t needed = fuse_add_direntry(request, buffer.data() + used, size - used,
                                            entry.name.c_str(), &attributes, at + 1);
    if (needed > size - used) break;
    used += needed;
  }
  fuse_reply_buf(request, buffer.data(), used);
}

void Operations::Release(fuse_req_t request, fuse_ino_t, fuse_file_info* info) {
  CloseHandle(info->fh);
  fuse_reply_err(request, 0);
}

void Operations::ReplyOpen(fuse_req_t request, Handle handle, fuse_file_info* info) {
  {
    const absl::MutexLock lock(&mutex_);
    info->fh = next_handle_++;
    handles_[info->fh] = std::make_shared<Handle>(std::move(handle));
  }
  if (fuse_reply_open(request, info) != 0) CloseHandle(info->fh);
}

std::shared_ptr<Operations::Handle> Operations::FindHandle(uint64_t number) {
  const absl::MutexLock lock(&mutex_);
  return handles_.at(number);
}

void Operations::CloseHandle(uint64_t number) {
  const std::shared_ptr<Handle> last = FindHandle(number);  // Outlives the lock.
  const absl::MutexLock lock(&mutex_);
  handles_.erase(number);
}

void Operations::Fail(fuse_req_t request, const std::string& path, const absl::Status& status) {
  const std::string message = absl::StrCat("cannot read ", path, ": ", status.message());
  {
    // The kernel retries a failed read-ahead page by page.
    const absl::MutexLock lock(&mutex_);
    if (std::exchange(last_failure_, message) != message) spdlog::error("{}", message);
  }
  fuse_reply_err(request, ErrorNumberOf(status));
}

}  // namespace ptc::fuse
