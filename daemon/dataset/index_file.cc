#include "daemon/dataset/index_file.h"

#include <fcntl.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "PTCINDEX";
constexpr uint64_t kVersion = 1;
constexpr int64_t kHeaderBytes = 32;
constexpr int kBeginBits = 48;
constexpr int kSizeBits = 40;
constexpr int64_t kBufferEntries = 1 << 14;
constexpr std::string_view kUnfinished = "unfinished-";
constexpr auto kKeepUnused = std::chrono::days(30);

using Entry = std::array<uint64_t, 2>;
constexpr int64_t kEntryBytes = sizeof(Entry);

constexpr uint64_t LowBits(uint64_t word, int bits) { return word & ((uint64_t{1} << bits) - 1); }

Entry WithCheck(Entry entry, int64_t number) {
  entry[1] = LowBits(entry[1], kSizeBits);
  entry[1] |= XXH3_64bits_withSeed(entry.data(), kEntryBytes, number) << kSizeBits;
  return entry;
}

absl::Status WriteFailure() {
  return absl::ErrnoToStatus(errno, "cannot write an index under the daemon's --dir");
}

absl::Status WriteAll(const UniqueFd& fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd.get(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return WriteFailure();
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> CreateUnfinished(const fs::path& folder, std::string& name) {
  name = (folder / kUnfinished).string() + "XXXXXX";
  UniqueFd fd(mkostemp(name.data(), O_CLOEXEC));
  if (!fd.valid()) return WriteFailure();
  return fd;
}

absl::Status Damaged(const std::string& path) {
  return absl::DataLossError(absl::StrFormat("the index %s is damaged", path));
}

}  // namespace

absl::StatusOr<EntrySpool> EntrySpool::Create(const fs::path& folder) {
  std::string name;
  PTC_ASSIGN_OR_RETURN(UniqueFd fd, CreateUnfinished(folder, name));
  unlink(name.c_str());
  return EntrySpool(std::move(fd));
}

absl::Status EntrySpool::Add(ByteRange range, uint16_t tag) {
  if (range.begin >> kBeginBits != 0 || range.size() >> kSizeBits != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the sample at bytes [%d, %d) is beyond the limits of 1 TiB a sample and 256 TiB a file",
        range.begin, range.end));
  }
  AppendInteger<uint64_t>(buffer_, range.begin | uint64_t{tag} << kBeginBits);
  AppendInteger<uint64_t>(buffer_, range.size());
  return ++size_ % kBufferEntries == 0 ? Flush() : absl::OkStatus();
}

absl::Status EntrySpool::Flush() {
  PTC_RETURN_IF_ERROR(WriteAll(fd_, buffer_));
  buffer_.clear();
  return absl::OkStatus();
}

absl::Status IndexFile::Write(const fs::path& path, absl::Span<const Run> runs,
                              const std::string& sources, absl::FunctionRef<absl::Status()> check) {
  std::string name;
  PTC_ASSIGN_OR_RETURN(const UniqueFd fd, CreateUnfinished(path.parent_path(), name));
  absl::Cleanup remove = [&] { unlink(name.c_str()); };

  int64_t total = 0;
  for (const Run& run : runs) total += run.count;
  std::string header(kMagic);
  AppendInteger(header, kVersion);
  AppendInteger(header, total);
  AppendInteger(header, XXH3_64bits(sources.data(), sources.size()));
  PTC_RETURN_IF_ERROR(WriteAll(fd, header));

  std::vector<Entry> entries;
  int64_t number = 0;
  for (const Run& run : runs) {
    for (int64_t done = 0; done < run.count; done += kBufferEntries) {
      PTC_RETURN_IF_ERROR(check());
      entries.resize(std::min(kBufferEntries, run.count - done));
      const size_t size = entries.size() * kEntryBytes;
      if (pread(run.spool->fd_.get(), entries.data(), size, (run.first + done) * kEntryBytes) !=
          size) {
        return WriteFailure();
      }
      for (Entry& entry : entries) entry = WithCheck(entry, number++);
      PTC_RETURN_IF_ERROR(WriteAll(fd, {reinterpret_cast<const char*>(entries.data()), size}));
    }
  }
  PTC_RETURN_IF_ERROR(WriteAll(fd, sources));
  // No fsync: what a power failure loses fails its check, and is built again.
  if (rename(name.c_str(), path.c_str()) != 0) return WriteFailure();
  std::move(remove).Cancel();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const IndexFile>> IndexFile::Open(const fs::path& path) {
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return absl::ErrnoToStatus(errno, "cannot open the index " + path.string());
  posix_fadvise(fd.get(), 0, 0, POSIX_FADV_RANDOM);
  PTC_ASSIGN_OR_RETURN(std::shared_ptr<LocalFile> file, LocalFile::Adopt(std::move(fd), path));
  PTC_ASSIGN_OR_RETURN(const std::string header, file->ReadUpTo(0, kHeaderBytes));
  if (header.size() < kHeaderBytes || !header.starts_with(kMagic) ||
      LoadAt<uint64_t>(header, 8) != kVersion ||
      LoadAt<uint64_t>(header, 16) > (file->size() - kHeaderBytes) / kEntryBytes) {
    return Damaged(path);
  }
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return std::shared_ptr<const IndexFile>(
      new IndexFile(std::move(file), LoadAt<int64_t>(header, 16), LoadAt<uint64_t>(header, 24)));
}

void IndexFile::RemoveStale(const fs::path& folder) {
  const auto oldest = fs::file_time_type::clock::now() - kKeepUnused;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code ignored;
    if (entry->path().filename().string().starts_with(kUnfinished) ||
        (entry->path().extension() == ".index" && entry->last_write_time(ignored) < oldest)) {
      fs::remove(entry->path(), ignored);
    }
  }
}

absl::Status IndexFile::Find(std::vector<Query> queries) const {
  std::ranges::sort(queries, {}, &Query::entry);
  std::vector<Entry> entries(queries.size());
  std::vector<SourceRead> reads;
  reads.reserve(queries.size());
  for (size_t i = 0; i < queries.size(); ++i) {
    if (queries[i].entry >= entries_) return Damaged(file_->path());
    reads.push_back({.offset = kHeaderBytes + queries[i].entry * kEntryBytes,
                     .out = {reinterpret_cast<char*>(&entries[i]), kEntryBytes}});
  }
  int waits = 0;
  const auto on_wait = [&] {
    if (++waits == WaitsWhenCold(std::ssize(reads))) file_->Announce(reads);
  };
  if (!file_->ReadAll(reads, on_wait).ok()) return Damaged(file_->path());
  for (size_t i = 0; i < queries.size(); ++i) {
    const Entry& words = entries[i];
    if (words != WithCheck(words, queries[i].entry)) return Damaged(file_->path());
    const auto begin = static_cast<int64_t>(LowBits(words[0], kBeginBits));
    queries[i].sample->range = {begin, begin + static_cast<int64_t>(LowBits(words[1], kSizeBits))};
    queries[i].sample->tag = words[0] >> kBeginBits;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> IndexFile::ReadSources() const {
  constexpr int64_t kMaxBytes = 1 << 30;
  PTC_ASSIGN_OR_RETURN(std::string sources,
                       file_->ReadUpTo(kHeaderBytes + entries_ * kEntryBytes, kMaxBytes));
  if (XXH3_64bits(sources.data(), sources.size()) != sources_hash_) return Damaged(file_->path());
  return sources;
}

}  // namespace ptc::dataset
