#include "daemon/store/digests.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "absl/functional/function_ref.h"
#include "daemon/base/thread.h"

namespace ptc {
namespace {

// Calls `visit` with each position in `pieces` and that piece, on more threads the larger they are.
void ForEachPiece(const Contents& contents, absl::Span<const int> pieces,
                  absl::FunctionRef<void(size_t, const Contents::Piece&)> visit) {
  constexpr int64_t kBytesPerThread = 32 << 20;
  constexpr int64_t kMaxThreads = 8;
  int64_t size_bytes = 0;
  for (const int index : pieces) size_bytes += contents.pieces()[index].SizeBytes();
  const int64_t thread_count =
      std::min<int64_t>({size_bytes / kBytesPerThread, std::ssize(pieces), kMaxThreads,
                         std::thread::hardware_concurrency()});
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < pieces.size(); i = next++) visit(i, contents.pieces()[pieces[i]]);
  };
  std::vector<Thread> others;
  while (std::ssize(others) + 1 < thread_count) others.emplace_back(work);
  work();
}

uint64_t DigestOf(const Block& block, const Contents::Piece& piece) {
  return Checksum(block.data(), piece.view, piece.element_bytes);
}

}  // namespace

SharedDigests::Check::Check(SharedDigests& shared) : shared_(shared) {
  const MutexLock lock(&shared_.mutex_);
  shared_.checks_.push_back(this);
}

SharedDigests::Check::~Check() {
  const MutexLock lock(&shared_.mutex_);
  std::erase(shared_.checks_, this);
}

std::shared_future<uint64_t> SharedDigests::Check::Digest(const Block& block,
                                                          const Contents::Piece& piece) {
  const std::pair key(&block, piece.view.offset_bytes);
  std::promise<uint64_t> promise;
  std::shared_future<uint64_t> digest = promise.get_future();
  {
    const MutexLock lock(&shared_.mutex_);
    if (const auto found = begun_.find(key); found != begun_.end()) return found->second;
    for (Check* check : shared_.checks_) check->begun_.try_emplace(key, digest);
  }
  promise.set_value(DigestOf(block, piece));
  return digest;
}

std::vector<uint64_t> DigestPieces(const Block& block, const Contents& contents,
                                   absl::Span<const int> pieces, SharedDigests::Check* check) {
  // Reading a smaller piece again costs less than sharing its digest.
  constexpr int64_t kLeastSharedBytes = 64 << 10;
  std::vector<uint64_t> digests(pieces.size());
  std::vector<std::shared_future<uint64_t>> shared(pieces.size());
  ForEachPiece(contents, pieces, [&](size_t i, const Contents::Piece& piece) {
    if (check != nullptr && piece.SizeBytes() >= kLeastSharedBytes) {
      shared[i] = check->Digest(block, piece);
    } else {
      digests[i] = DigestOf(block, piece);
    }
  });
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (shared[i].valid()) digests[i] = shared[i].get();
  }
  return digests;
}

std::vector<std::optional<uint64_t>> DigestPiecesWhile(const Block& block, const Contents& contents,
                                                       absl::Span<const int> pieces,
                                                       HashProgress progress) {
  std::vector<std::optional<uint64_t>> digests(pieces.size());
  ForEachPiece(contents, pieces, [&](size_t i, const Contents::Piece& piece) {
    digests[i] = ChecksumWhile(block.data(), piece.view, piece.element_bytes, progress);
  });
  return digests;
}

}  // namespace ptc
