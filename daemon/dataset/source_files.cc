#include "daemon/dataset/source_files.h"

#include <sys/resource.h>

#include <algorithm>
#include <string>

#include "daemon/dataset/format.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

constexpr int64_t kRememberedDigests = 100'000;
constexpr int64_t kHashPieceBytes = 256 * LocalFile::kDigestBlockBytes;

// The rest of the daemon needs descriptors too.
int64_t MaxOpenFiles() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(std::clamp<rlim_t>(limit.rlim_cur / 4, 16, 16384));
}

}  // namespace

SourceCache::SourceCache() : open(MaxOpenFiles()), digests(kRememberedDigests) {}

SourceFiles::SourceFiles(DataRoots roots, SourceCache& cache, const std::atomic<bool>& stopping)
    : roots_(std::move(roots)), cache_(cache), stopping_(stopping) {}

std::string SourceFiles::KeyOf(const std::string& path, const Stamp& stamp) const {
  std::string key = path;
  AppendInteger(key, stamp.size_bytes);
  AppendInteger(key, stamp.modified_ns);
  AppendInteger(key, stamp.changed_ns);
  AppendInteger(key, roots_.uid());
  return key;
}

absl::StatusOr<std::shared_ptr<LocalFile>> SourceFiles::Open(const v1::Source& source) {
  PTC_ASSIGN_OR_RETURN(std::shared_ptr<LocalFile> file, roots_.Open(source.path()));
  if (file->stamp() == StampOf(source)) return file;
  if (file->size() != source.size_bytes()) return SourceChanged(source.path());
  PTC_ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(*file));
  if (digest != source.digest()) return SourceChanged(source.path());
  return file;
}

absl::StatusOr<uint64_t> SourceFiles::DigestOf(const LocalFile& file) {
  const auto hash = [&]() -> LruCache<const uint64_t>::Result {
    uint64_t sum = 0;
    for (int64_t at = 0; at < file.size(); at += kHashPieceBytes) {
      if (stopping_) return absl::CancelledError("the daemon is stopping");
      PTC_ASSIGN_OR_RETURN(const uint64_t piece,
                           file.Digest({at, std::min(at + kHashPieceBytes, file.size())}));
      sum += piece;
    }
    PTC_RETURN_IF_ERROR(file.CheckUnchanged());
    return std::make_shared<const uint64_t>(sum);
  };
  PTC_ASSIGN_OR_RETURN(const auto digest,
                       cache_.digests.Get(KeyOf(file.path(), file.stamp()), hash));
  return *digest;
}

absl::Status SourceFiles::Read(const v1::Source& source, absl::Span<const SourceRead> reads,
                               absl::FunctionRef<void()> on_wait) {
  const std::string key = KeyOf(source.path(), StampOf(source));
  absl::Status status;
  // A new stamp may only mean that the file was touched or linked, which Open finds out.
  for (int attempt = 0; attempt < 2; ++attempt) {
    PTC_ASSIGN_OR_RETURN(const auto file, cache_.open.Get(key, [&] { return Open(source); }));
    status = file->ReadAll(reads, on_wait);
    if (status.ok()) status = file->CheckUnchanged();
    if (status.ok()) break;
    cache_.open.Erase(key);
  }
  return status;
}

void SourceFiles::Announce(const v1::Source& source, absl::Span<const SourceRead> reads) {
  const auto file =
      cache_.open.Get(KeyOf(source.path(), StampOf(source)), [&] { return Open(source); });
  if (file.ok()) (*file)->Announce(reads);
}

}  // namespace ptc::dataset
