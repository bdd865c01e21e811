#include "daemon/dataset/local_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <utility>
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

// Reads that one call performs.
struct Batch {
  absl::Span<const SourceRead> reads;
  ByteRange range;
};

Batch TakeBatch(absl::Span<const SourceRead>& reads) {
  // Copying this much more costs less than another call.
  constexpr int64_t kMaxExtraBytes = 6 << 10;
  constexpr int64_t kMaxBatchBytes = 256 << 10;
  ByteRange range = {reads.front().offset, reads.front().offset + std::ssize(reads.front().out)};
  size_t count = 1;
  for (const bool small = range.size() <= kMaxExtraBytes; small && count < reads.size(); ++count) {
    const int64_t end = std::max(range.end, reads[count].offset + std::ssize(reads[count].out));
    if (end - range.end > kMaxExtraBytes || end - range.begin > kMaxBatchBytes) break;
    range.end = end;
  }
  const Batch batch = {reads.first(count), range};
  reads.remove_prefix(count);
  return batch;
}

// Far longer than a read from the page cache takes. Few network filesystems can be asked instead.
std::chrono::nanoseconds WaitingTime(int64_t size_bytes) {
  return std::chrono::microseconds(30) + std::chrono::nanoseconds(size_bytes / 2);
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

absl::Status LocalFile::ReadAll(absl::Span<const SourceRead> reads,
                                absl::FunctionRef<void()> on_wait) const {
  std::vector<char> shared;
  auto before = std::chrono::steady_clock::now();
  while (!reads.empty()) {
    const auto [batch, range] = TakeBatch(reads);
    if (batch.size() == 1) {
      PTC_RETURN_IF_ERROR(ReadAt(range.begin, batch.front().out));
    } else {
      if (std::ssize(shared) < range.size()) shared.resize(range.size());
      PTC_RETURN_IF_ERROR(ReadAt(range.begin, absl::MakeSpan(shared).first(range.size())));
      for (const SourceRead& read : batch) {
        std::copy_n(shared.data() + (read.offset - range.begin), read.out.size(), read.out.data());
      }
    }
    const auto now = std::chrono::steady_clock::now();
    if (now - std::exchange(before, now) > WaitingTime(range.size())) on_wait();
  }
  return absl::OkStatus();
}

void LocalFile::Announce(absl::Span<const SourceRead> reads) const {
  while (!reads.empty()) {
    const ByteRange range = TakeBatch(reads).range;
    // A size of 0 would mean the rest of the file.
    if (range.size() > 0) posix_fadvise(fd_.get(), range.begin, range.size(), POSIX_FADV_WILLNEED);
  }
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
