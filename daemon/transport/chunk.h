// What the two ends of a chunk do, whatever carries it.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/store/store.h"
#include "daemon/transport/inbox.h"
#include "daemon/transport/transport.h"

namespace ptc {

v1::ReadRequest AskForChunk(const ChunkRequest& chunk);
// Fails unless they are well formed and fit one chunk.
absl::StatusOr<std::vector<TensorBox>> SlicesOf(const v1::ReadRequest& request);

// Packs the chunk that `request` asks for into `room(size_bytes)`, which is at most kChunkBytes.
// Fails with NotFound if the node lacks some of it.
struct PackedChunk {
  int count = 0;
  int64_t size_bytes = 0;
  uint64_t checksum = 0;
};
absl::StatusOr<PackedChunk> PackChunk(Store& store, const Inbox& inbox,
                                      const v1::ReadRequest& request,
                                      absl::FunctionRef<std::byte*(int64_t)> room);

// The size of the first `count` slices, or of all if there are fewer.
int64_t SizeBytes(absl::Span<const TensorBox> slices, size_t count);

// Fails with DataLoss unless `bytes` are what the source has packed for `chunk`.
absl::Status CheckChunk(const ChunkRequest& chunk, const PackedChunk& packed,
                        const std::byte* bytes);

}  // namespace ptc
