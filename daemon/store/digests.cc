#include "daemon/store/digests.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "daemon/store/checksum.h"

namespace ptc {

std::vector<uint64_t> DigestPieces(const Block& block, const Contents& contents,
                                   absl::Span<const int> pieces) {
  constexpr int64_t kBytesPerThread = 32 << 20;
  constexpr int64_t kMaxThreads = 8;
  int64_t size_bytes = 0;
  for (const int index : pieces) {
    const Contents::Piece& piece = contents.pieces()[index];
    size_bytes += Volume(piece.view.box) * piece.element_bytes;
  }
  const int64_t thread_count = std::min<int64_t>(
      {size_bytes / kBytesPerThread, kMaxThreads, std::thread::hardware_concurrency()});

  std::vector<uint64_t> digests(pieces.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < pieces.size(); i = next++) {
      const Contents::Piece& piece = contents.pieces()[pieces[i]];
      digests[i] = Checksum(block.data(), piece.view, piece.element_bytes);
    }
  };
  {
    std::vector<std::jthread> others;
    while (std::ssize(others) + 1 < thread_count) others.emplace_back(work);
    work();
  }
  return digests;
}

}  // namespace ptc
