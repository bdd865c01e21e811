// Takes the place of daemon/store/block.cc in ptc_sim_scale. A real block is an open, mapped file,
// and one process cannot have as many as 2,000 nodes do. These lie on the heap, and are lent as
// copies. They do not outlive their daemon.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "daemon/store/block.h"

namespace ptc {
namespace {

// The copies that workers are writing to.
std::map<const Block*, UniqueFd>& Drafts() {
  static std::map<const Block*, UniqueFd> drafts;
  return drafts;
}

}  // namespace

int64_t WholePages(int64_t bytes) { return std::max<int64_t>(1, (bytes + 4095) / 4096) * 4096; }

Block::Block(std::filesystem::path path, UniqueFd fd, std::string job_uid)
    : path_(std::move(path)), fd_(std::move(fd)), job_uid_(std::move(job_uid)), id_(RandomBits()) {}

Block::~Block() { Remove(); }

absl::StatusOr<std::unique_ptr<Block>> Block::Create(const std::filesystem::path& /*dir*/,
                                                     const std::string& job_uid) {
  return std::unique_ptr<Block>(new Block({}, UniqueFd(), job_uid));
}

absl::StatusOr<std::unique_ptr<Block>> Block::Open(const std::filesystem::path& /*path*/) {
  return absl::UnimplementedError("a block on the heap has no file");
}

absl::Status Block::Resize(int64_t size_bytes, int64_t capacity_bytes) {
  delete[] data_;
  data_ = new std::byte[capacity_bytes]();
  size_bytes_ = size_bytes;
  capacity_bytes_ = capacity_bytes;
  return absl::OkStatus();
}

absl::Status Block::Shrink(int64_t size_bytes) {
  size_bytes_ = capacity_bytes_ = size_bytes;
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> Block::Lend(bool writable) const {
  UniqueFd copy(memfd_create("block", MFD_CLOEXEC));
  if (!copy.valid() || write(copy.get(), data_, size_bytes_) != size_bytes_) {
    return absl::ErrnoToStatus(errno, "cannot lend a block");
  }
  if (writable) Drafts()[this] = UniqueFd(dup(copy.get()));
  return copy;
}

// The daemon asks when the worker seals.
bool Block::OnLoan() const {
  const auto draft = Drafts().extract(this);
  return draft && pread(draft.mapped().get(), data_, size_bytes_, 0) < 0;
}

absl::Status Block::WriteLabel(const std::string& label) const {
  label_ = label;
  return absl::OkStatus();
}

std::optional<std::string> Block::ReadLabel() const { return label_; }
bool Block::HasLabel() const { return label_.has_value(); }
void Block::RemoveLabel() const { label_.reset(); }

// NOLINTBEGIN(readability-convert-member-functions-to-static): block.h declares them.
bool Block::InUseElsewhere() const { return false; }
bool Block::Deleted() const { return false; }
absl::Status Block::Restore() { return absl::OkStatus(); }
// NOLINTEND(readability-convert-member-functions-to-static)

void Block::Remove() {
  Drafts().erase(this);
  delete[] std::exchange(data_, nullptr);
  size_bytes_ = capacity_bytes_ = 0;
}

}  // namespace ptc
