#include "daemon/store/block.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "daemon/store/files.h"
#include "daemon/store/truncation_guard.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// Workers cache mappings by id, also across daemon restarts.
uint64_t NewId() { return absl::Uniform<uint64_t>(absl::BitGen()); }

}  // namespace

int64_t WholePages(int64_t bytes) {
  constexpr int64_t kPageBytes = 4096;
  return std::max<int64_t>(1, bytes / kPageBytes + (bytes % kPageBytes != 0 ? 1 : 0)) * kPageBytes;
}

Block::Block(std::filesystem::path path, UniqueFd fd, std::string job_uid)
    : path_(std::move(path)), fd_(std::move(fd)), job_uid_(std::move(job_uid)), id_(NewId()) {}

Block::~Block() { Map(0).IgnoreError(); }

absl::StatusOr<std::unique_ptr<Block>> Block::Create(const std::filesystem::path& dir,
                                                     const std::string& job_uid) {
  const std::filesystem::path path = dir / absl::StrFormat("%s-%d.block", job_uid, NewId());
  UniqueFd fd(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!fd.valid()) return FileError("create", path);
  return std::unique_ptr<Block>(new Block(path, std::move(fd), job_uid));
}

absl::StatusOr<std::unique_ptr<Block>> Block::Open(const std::filesystem::path& path) {
  const std::pair<std::string, std::string> name = absl::StrSplit(path.stem().string(), '-');
  if (uint64_t number = 0; !absl::SimpleAtoi(name.second, &number)) {
    return absl::DataLossError(absl::StrFormat("%s is not named as a block is", path.string()));
  }
  UniqueFd fd(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!fd.valid()) return FileError("open", path);
  const int64_t size_bytes = lseek(fd.get(), 0, SEEK_END);
  std::unique_ptr<Block> block(new Block(path, std::move(fd), name.first));
  PTC_RETURN_IF_ERROR(block->Map(size_bytes));
  return block;
}

absl::Status Block::Resize(int64_t size_bytes, int64_t capacity_bytes) {
  if (capacity_bytes < capacity_bytes_) PTC_RETURN_IF_ERROR(Shrink(capacity_bytes));
  // Several times faster than touching a mapping, and pages from fallocate stay slow until written.
  static const std::vector<char> zeros(1 << 20);
  for (int64_t offset = capacity_bytes_; offset < capacity_bytes;) {
    const int64_t count = std::min<int64_t>(zeros.size(), capacity_bytes - offset);
    const ssize_t written = pwrite(fd_.get(), zeros.data(), count, offset);
    if (written < 0 && errno != EINTR) return FileError("grow", path_);
    offset += std::max<ssize_t>(written, 0);
  }
  if (capacity_bytes > capacity_bytes_) PTC_RETURN_IF_ERROR(Map(capacity_bytes));
  size_bytes_ = size_bytes;
  return absl::OkStatus();
}

absl::Status Block::Shrink(int64_t size_bytes) {
  if (size_bytes == capacity_bytes_) return absl::OkStatus();
  if (ftruncate(fd_.get(), size_bytes) != 0) return FileError("shrink", path_);
  size_bytes_ = capacity_bytes_ = size_bytes;
  id_ = NewId();  // Last, so that no worker pins the lost pages under the new id.
  return absl::OkStatus();
}

absl::Status Block::Map(int64_t size_bytes) {
  if (data_ != nullptr) {
    Unguard(data_);
    munmap(data_, mapped_bytes_);
  }
  data_ = nullptr;
  size_bytes_ = capacity_bytes_ = mapped_bytes_ = 0;
  if (size_bytes == 0) return absl::OkStatus();
  void* data =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd_.get(), 0);
  if (data == MAP_FAILED) return FileError("map", path_);
  data_ = static_cast<std::byte*>(data);
  size_bytes_ = capacity_bytes_ = mapped_bytes_ = size_bytes;
  GuardAgainstTruncation(data_, size_bytes, fd_.get());
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> Block::Lend(bool writable) const {
  // A lock belongs to one opening of the file, so a duplicate of ours would not do.
  UniqueFd fd(open(path_.c_str(), (writable ? O_RDWR : O_RDONLY) | O_CLOEXEC));
  if (!fd.valid() || flock(fd.get(), LOCK_SH | LOCK_NB) != 0) return FileError("lend", path_);
  return fd;
}

bool Block::OnLoan() const {
  if (flock(fd_.get(), LOCK_EX | LOCK_NB) != 0) return true;
  flock(fd_.get(), LOCK_UN);
  return false;
}

bool Block::InUseElsewhere() const {
  // Ending a lease resets its signal, so two threads must not overlap.
  static absl::Mutex mutex(absl::kConstInit);
  absl::MutexLock lock(&mutex);
  // The kernel grants a write lease only to a file's sole opening, whatever namespaces the others
  // are in. Opening the file meanwhile signals the holder: SIGURG is ignored, and SIGIO would kill.
  if (fcntl(fd_.get(), F_SETSIG, SIGURG) != 0 || fcntl(fd_.get(), F_SETLEASE, F_WRLCK) != 0) {
    return true;
  }
  fcntl(fd_.get(), F_SETLEASE, F_UNLCK);
  return false;
}

std::filesystem::path Block::LabelPath() const {
  return std::filesystem::path(path_).replace_extension("label");
}

absl::Status Block::WriteLabel(const std::string& label) const {
  return ReplaceFile(LabelPath(), label);
}

std::optional<std::string> Block::ReadLabel() const { return ReadFile(LabelPath()); }

bool Block::HasLabel() const { return access(LabelPath().c_str(), F_OK) == 0; }

void Block::RemoveLabel() const { unlink(LabelPath().c_str()); }

void Block::Remove() {
  RemoveLabel();
  unlink(path_.c_str());
  Map(0).IgnoreError();
  // If this fails, the memory comes back when the last mapping goes.
  [[maybe_unused]] const int result = ftruncate(fd_.get(), 0);
}

}  // namespace ptc
