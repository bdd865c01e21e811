#include "daemon/dataset/read_ahead.h"

#include <algorithm>

#include "ptc/status.h"

namespace ptc::dataset {
namespace {

constexpr int kThreads = 4;
constexpr int kChunksAhead = 4;
constexpr size_t kMaxWanted = 64;

}  // namespace

std::string ReadAhead::Chunk::Key() const { return absl::StrCat(part.key, "@", number); }

ReadAhead::ReadAhead()
    : chunks_(kCacheBytes, [](const std::string& bytes) {
        // The floor stands for the bookkeeping of a tiny file.
        return std::max<int64_t>(std::ssize(bytes), 1024);
      }) {
  for (int i = 0; i < kThreads; ++i) threads_.emplace_back([this] { Work(); });
}

ReadAhead::~ReadAhead() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
}

absl::Status ReadAhead::Read(const OpenPart& part, int64_t offset, absl::Span<char> out) {
  while (!out.empty()) {
    const int64_t number = offset / kChunkBytes;
    for (int64_t next = number + 1;
         next <= number + kChunksAhead && next * kChunkBytes < part.content->size(); ++next) {
      const Chunk chunk = {part, next};
      if (chunks_.Contains(chunk.Key())) continue;
      Suggest(chunk.Key(), [this, chunk] {
        // A reader that needs the chunk tries again, and reports the failure.
        if (!chunks_.Contains(chunk.Key())) Fetch(chunk).IgnoreError();
      });
    }
    PTC_ASSIGN_OR_RETURN(const auto bytes, Fetch({part, number}));
    const size_t copied = bytes->copy(out.data(), out.size(), offset % kChunkBytes);
    out.remove_prefix(copied);
    offset += static_cast<int64_t>(copied);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const std::string>> ReadAhead::Fetch(const Chunk& chunk) {
  return chunks_.Get(chunk.Key(), [&]() -> LruCache<const std::string>::Result {
    const Content& content = *chunk.part.content;
    const int64_t offset = chunk.number * kChunkBytes;
    std::string bytes(std::min(kChunkBytes, content.size() - offset), '\0');
    PTC_RETURN_IF_ERROR(chunk.part.corpus->Read(content.Resolve(offset, absl::MakeSpan(bytes))));
    return std::make_shared<const std::string>(std::move(bytes));
  });
}

void ReadAhead::Suggest(std::string key, std::function<void()> work) {
  const absl::MutexLock lock(&mutex_);
  if (wanted_.size() < kMaxWanted &&
      std::ranges::none_of(wanted_, [&](const auto& other) { return other.first == key; })) {
    wanted_.emplace_back(std::move(key), std::move(work));
  }
}

void ReadAhead::Work() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !wanted_.empty();
  };
  while (true) {
    absl::ReleasableMutexLock lock(&mutex_);
    mutex_.Await(absl::Condition(&has_work));
    if (stopping_) return;
    const std::function<void()> work = std::move(wanted_.front().second);
    wanted_.pop_front();
    lock.Release();
    work();
  }
}

}  // namespace ptc::dataset
