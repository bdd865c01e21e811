#include "daemon/transport/grpc_transport.h"

#include <array>

#include "daemon/transport/chunk.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/support/byte_buffer.h"
#include "ptc/status.h"

namespace ptc {
namespace {

using google::protobuf::internal::WireFormatLite;

constexpr uint32_t kData = WireFormatLite::MakeTag(v1::ReadReply::kDataFieldNumber,
                                                   WireFormatLite::WIRETYPE_LENGTH_DELIMITED);

// The encoding of a ReadReply, up to where its data begins.
std::string HeadOfReply(const PackedChunk& packed) {
  v1::ReadReply fields;
  fields.set_count(packed.count);
  fields.set_checksum(packed.checksum);
  std::string head = fields.SerializeAsString();
  using Output = google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 16> prefix{};
  uint8_t* end = Output::WriteTagToArray(kData, prefix.data());
  end = Output::WriteVarint64ToArray(packed.size_bytes, end);
  head.append(prefix.data(), end);
  return head;
}

// Reads a ReadReply with its data straight into `target`, which saves a copy of every byte.
bool ParseReply(google::protobuf::io::CodedInputStream& input, std::byte* target,
                int64_t room_bytes, PackedChunk& packed) {
  constexpr uint32_t kCount =
      WireFormatLite::MakeTag(v1::ReadReply::kCountFieldNumber, WireFormatLite::WIRETYPE_VARINT);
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
  // A slow source that no other can replace must get its time. A frozen one is noticed sooner.
  constexpr absl::Duration kChunkTime = absl::Minutes(1);
  PackedChunk packed;
  const auto parse = [&](auto& input) {
    return ParseReply(input, target, SizeBytes(chunk.slices, chunk.slices.size()), packed);
  };
  PTC_RETURN_IF_ERROR(
      peers_.Send(chunk.source, rpc::kReadChunk.path, AskForChunk(chunk), parse,
                  {.time = kChunkTime, .watched = true, .abandoned = chunk.abandoned}));
  PTC_RETURN_IF_ERROR(CheckChunk(chunk, packed, target));
  return Pulled{.count = packed.count};
}

absl::Status ServeChunk(Store& store, const Inbox& inbox, const v1::ReadRequest& request,
                        grpc::ByteBuffer& reply) {
  grpc::Slice data;
  const auto room = [&](int64_t size_bytes) {
    data = grpc::Slice(size_bytes);
    // Nothing else refers to the slice yet.
    return reinterpret_cast<std::byte*>(const_cast<uint8_t*>(data.begin()));
  };
  PTC_ASSIGN_OR_RETURN(const PackedChunk packed, PackChunk(store, inbox, request, room));
  const std::array slices = {grpc::Slice(HeadOfReply(packed)), data.sub(0, packed.size_bytes)};
  grpc::ByteBuffer(slices.data(), slices.size()).Swap(&reply);
  return absl::OkStatus();
}

}  // namespace ptc
