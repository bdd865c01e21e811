#include "daemon/transport/grpc_transport.h"

#include <cstring>

#include "absl/strings/str_format.h"
#include "daemon/store/checksum.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// After this the receiver asks again. A relay that waited longer could tie up every stream of a
// node on which it depends itself.
constexpr absl::Duration kRelayWait = absl::Milliseconds(200);

bool Pack(absl::Span<const StoredPart> parts, const TensorBox& slice, std::byte* target) {
  const Located located =
      Locate(parts, slice.key, PackedView(slice.box, slice.element_bytes), slice.element_bytes);
  if (!located.missing.empty()) return false;
  for (const auto& [part, copy] : located.copies) RunCopy(copy, parts[part].block->data(), target);
  return true;
}

}  // namespace

absl::StatusOr<int> GrpcTransport::Pull(const std::string& source, const v1::SnapshotRef& snapshot,
                                        absl::Span<const TensorBox> slices, bool relayed,
                                        std::byte* target) {
  PTC_ASSIGN_OR_RETURN(const v1::ReadReply reply,
                       peers_.Call(source, AskForChunk(snapshot, slices, relayed)));
  absl::StatusOr<int> count = UnpackChunk(reply, slices, target);
  PTC_RETURN_IF_ERROR(WithContext(count.status(), "node '" + source + "'"));
  return count;
}

v1::ReadRequest AskForChunk(const v1::SnapshotRef& snapshot, absl::Span<const TensorBox> slices,
                            bool relayed) {
  v1::ReadRequest request;
  *request.mutable_snapshot() = snapshot;
  request.set_relayed(relayed);
  for (const TensorBox& slice : slices) ToProto(slice, *request.add_slices());
  return request;
}

absl::StatusOr<int> UnpackChunk(const v1::ReadReply& reply, absl::Span<const TensorBox> slices,
                                std::byte* target) {
  const std::string& data = reply.data();
  int64_t size_bytes = 0;
  for (const TensorBox& slice : slices.subspan(0, reply.count())) size_bytes += slice.SizeBytes();
  if (reply.count() < 0 || reply.count() > slices.size() || data.size() != size_bytes ||
      Checksum(data.data(), data.size()) != reply.checksum()) {
    return absl::DataLossError("a chunk was damaged on its way");
  }
  std::memcpy(target, data.data(), data.size());
  return reply.count();
}

absl::StatusOr<v1::ReadReply> ServeChunk(Store& store, const Inbox& inbox,
                                         const v1::ReadRequest& request) {
  std::vector<TensorBox> slices;
  int64_t size_bytes = 0;
  for (const v1::KeyedBox& box : request.slices()) {
    PTC_ASSIGN_OR_RETURN(slices.emplace_back(), FromProto(box));
    if (slices.back().SizeBytes() > kChunkBytes - size_bytes) {
      return absl::InvalidArgumentError("the chunk is too large");
    }
    size_bytes += slices.back().SizeBytes();
  }
  const SnapshotId snapshot{request.snapshot().generation(), request.snapshot().step()};
  const std::vector<StoredPart> parts = store.PartsForPeer(snapshot);
  v1::ReadReply reply;
  std::string& data = *reply.mutable_data();
  data.resize(size_bytes);
  int64_t packed_bytes = 0;
  for (const TensorBox& slice : slices) {
    auto* target = reinterpret_cast<std::byte*>(data.data() + packed_bytes);
    if (!Pack(parts, slice, target)) {
      if (!request.relayed()) {
        return absl::NotFoundError(absl::StrFormat("it does not hold %s of '%s' at step %d",
                                                   ToString(slice.box), slice.key, snapshot.step));
      }
      const absl::Duration wait = packed_bytes == 0 ? kRelayWait : absl::ZeroDuration();
      if (!inbox.Read(snapshot, slice, target, wait)) break;
    }
    packed_bytes += slice.SizeBytes();
    reply.set_count(reply.count() + 1);
  }
  data.resize(packed_bytes);
  reply.set_checksum(Checksum(data.data(), data.size()));
  return reply;
}

}  // namespace ptc
