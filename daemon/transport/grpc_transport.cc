#include "daemon/transport/grpc_transport.h"

#include "daemon/transport/chunk.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "ptc/status.h"

namespace ptc {
namespace {

using google::protobuf::internal::WireFormatLite;

// Reads a ReadReply with its data straight into `target`, which saves a copy of every byte.
bool ParseReply(google::protobuf::io::CodedInputStream& input, std::byte* target,
                int64_t room_bytes, PackedChunk& packed) {
  constexpr uint32_t kCount =
      WireFormatLite::MakeTag(v1::ReadReply::kCountFieldNumber, WireFormatLite::WIRETYPE_VARINT);
  constexpr uint32_t kData = WireFormatLite::MakeTag(v1::ReadReply::kDataFieldNumber,
                                                     WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
  constexpr uint32_t kChecksum = WireFormatLite::MakeTag(v1::ReadReply::kChecksumFieldNumber,
                                                         WireFormatLite::WIRETYPE_FIXED64);
  uint32_t count = 0;
  uint32_t size_bytes = 0;
  while (const uint32_t tag = input.ReadTag()) {
    bool read = false;
    if (tag == kCount) {
      read = input.ReadVarint32(&count);
    } else if (tag == kData) {
      read = input.ReadVarint32(&size_bytes) && size_bytes <= room_bytes &&
             input.ReadRaw(target, size_bytes);
    } else if (tag == kChecksum) {
      read = input.ReadLittleEndian64(&packed.checksum);
    } else {
      read = WireFormatLite::SkipField(&input, tag);
    }
    if (!read) return false;
  }
  packed.count = count;
  packed.size_bytes = size_bytes;
  return true;
}

}  // namespace

absl::StatusOr<Pulled> GrpcTransport::Pull(const ChunkRequest& chunk, std::byte* target) {
  PackedChunk packed;
  PTC_RETURN_IF_ERROR(
      peers_.CallWatched(chunk.source, "/ptc.v1.Peer/Read", AskForChunk(chunk), [&](auto& input) {
        return ParseReply(input, target, SizeBytes(chunk.slices, chunk.slices.size()), packed);
      }));
  PTC_RETURN_IF_ERROR(CheckChunk(chunk, packed, target));
  return Pulled{.count = packed.count};
}

absl::StatusOr<v1::ReadReply> ServeChunk(Store& store, const Inbox& inbox,
                                         const v1::ReadRequest& request) {
  v1::ReadReply reply;
  std::string& data = *reply.mutable_data();
  const auto room = [&](int64_t size_bytes) {
    data.resize(size_bytes);
    return reinterpret_cast<std::byte*>(data.data());
  };
  PTC_ASSIGN_OR_RETURN(const PackedChunk packed, PackChunk(store, inbox, request, room));
  data.resize(packed.size_bytes);
  reply.set_count(packed.count);
  reply.set_checksum(packed.checksum);
  return reply;
}

}  // namespace ptc
