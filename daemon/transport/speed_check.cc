#include "daemon/transport/speed_check.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "daemon/base/thread.h"
#include "daemon/transport/chunk.h"
#include "ptc/status.h"

namespace ptc {

absl::StatusOr<v1::TestSourceReply> CheckSpeed(Transport& transport,
                                               const v1::TestSourceRequest& request) {
  constexpr double kMaxPulls = 100'000;
  constexpr double kMaxSeconds = 5;
  PTC_ASSIGN_OR_RETURN(const std::vector<TensorBox> slices, SlicesOf(request.chunk()));
  const int64_t size_bytes = SizeBytes(slices, slices.size());
  const double pulls_per_second = request.bytes_per_second() / static_cast<double>(size_bytes);
  if (!std::isfinite(pulls_per_second) || pulls_per_second <= 0) {
    return absl::InvalidArgumentError("a speed check needs a sample and a speed");
  }
  const double pulls = std::min(std::ceil(pulls_per_second), kMaxPulls);
  const Instant deadline = Now() + absl::Seconds(std::min(pulls / pulls_per_second, kMaxSeconds));

  std::atomic<int> left = static_cast<int>(pulls);
  std::atomic<bool> failed = false;
  const auto hopeless = [&] { return failed || Now() > deadline; };
  const ChunkRequest chunk{.source = request.source(),
                           .snapshot = request.chunk().snapshot(),
                           .slices = slices,
                           .use_gpu = true,
                           .abandoned = hopeless};
  std::vector<Thread> streams;
  while (std::ssize(streams) < std::min<int>(kDirectStreams, static_cast<int>(pulls))) {
    streams.emplace_back([&] {
      std::vector<std::byte> scratch(size_bytes);
      while (!failed && left-- > 0) {
        if (!transport.Pull(chunk, scratch.data()).ok() || hopeless()) failed = true;
      }
    });
  }
  streams.clear();
  v1::TestSourceReply reply;
  reply.set_fast_enough(!failed);
  return reply;
}

}  // namespace ptc
