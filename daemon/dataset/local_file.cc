#include "daemon/dataset/local_file.h"

#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

int64_t Nanoseconds(const timespec& time) {
  return absl::ToUnixNanos(absl::TimeFromTimespec(time));
}

absl::StatusOr<Stamp> StampOf(int fd, const std::string& path) {
  struct stat status = {};
  if (fstat(fd, &status) != 0) return absl::ErrnoToStatus(errno, "cannot examine " + path);
  return Stamp{status.st_size, Nanoseconds(status.st_mtim), Nanoseconds(status.st_ctim)};
}

}  // namespace

absl::StatusOr<std::shared_ptr<LocalFile>> LocalFile::Adopt(UniqueFd fd, const std::string& path) {
  PTC_ASSIGN_OR_RETURN(const Stamp stamp, StampOf(fd.get(), path));
  // File times advance by ticks, so a write within the tick of the last one would not show.
  constexpr absl::Duration kTick = absl::Milliseconds(11);
  const absl::Duration age = absl::Now() - absl::FromUnixNanos(stamp.changed_ns);
  if (age >= absl::ZeroDuration() && age < kTick) absl::SleepFor(kTick - age);
  return std::shared_ptr<LocalFile>(new LocalFile(std::move(fd), path, stamp));
}

absl::Status LocalFile::ReadAt(int64_t offset, absl::Span<char> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(fd_.get(), out.data(), out.size(), offset);
    if (count == 0) return SourceChanged(path());
    if (count < 0) {
      if (errno == EINTR) continue;
      return absl::ErrnoToStatus(errno, absl::StrFormat("cannot read %s at %d", path(), offset));
    }
    out.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status LocalFile::CheckUnchanged() const {
  PTC_ASSIGN_OR_RETURN(const Stamp now, StampOf(fd_.get(), path()));
  return now == stamp() ? absl::OkStatus() : SourceChanged(path());
}

absl::StatusOr<uint64_t> LocalFile::Digest(ByteRange piece) const {
  std::vector<char> block(std::min(kDigestBlockBytes, piece.size()));
  uint64_t sum = 0;
  for (int64_t at = piece.begin; at < piece.end; at += kDigestBlockBytes) {
    const int64_t data = lseek(fd_.get(), at, SEEK_DATA);
    if (data < 0 && errno == ENXIO) break;
    at = std::max(at, data / kDigestBlockBytes * kDigestBlockBytes);
    if (at >= piece.end) break;
    const size_t size = std::min(kDigestBlockBytes, piece.end - at);
    PTC_RETURN_IF_ERROR(ReadAt(at, absl::MakeSpan(block.data(), size)));
    // Zeros count for nothing, so that a copy without the holes has the same digest.
    if (block[0] == 0 && std::memcmp(block.data(), block.data() + 1, size - 1) == 0) continue;
    sum += XXH3_64bits_withSeed(block.data(), size, at);
  }
  return sum;
}

absl::Status SourceChanged(const std::string& path) {
  return absl::FailedPreconditionError(absl::StrCat(
      path, " has changed since it was indexed. Restore it, or add the files as a new dataset"));
}

}  // namespace ptc::dataset
