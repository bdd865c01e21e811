#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/dataset/content.h"
#include "daemon/dataset/corpus.h"
#include "daemon/dataset/lru_cache.h"

namespace ptc::dataset {

// A file of the mount.
struct OpenPart {
  // The same for the same bytes.
  std::string key;
  std::shared_ptr<Corpus> corpus;
  std::shared_ptr<const Content> content;
};

// Reads files whose samples come from other nodes, in chunks that it fetches ahead of the reader
// and keeps in a bounded cache. A chunk is a piece of the part, not of a source file, so a shuffle
// does not multiply the traffic. Thread-safe.
class ReadAhead {
 public:
  static constexpr int64_t kChunkBytes = 1 << 20;
  static constexpr int64_t kCacheBytes = 128 << 20;

  ReadAhead();
  ~ReadAhead();

  absl::Status Read(const OpenPart& part, int64_t offset, absl::Span<char> out);

  // Runs `work` in the background, unless work with this key, or too much, is waiting already.
  void Suggest(std::string key, std::function<void()> work);

 private:
  struct Chunk {
    OpenPart part;
    int64_t number;

    std::string Key() const;
  };

  absl::StatusOr<std::shared_ptr<const std::string>> Fetch(const Chunk& chunk);
  void Work();

  LruCache<const std::string> chunks_;
  absl::Mutex mutex_;
  std::deque<std::pair<std::string, std::function<void()>>> wanted_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace ptc::dataset
