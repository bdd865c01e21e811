#include "daemon/dataset/formats/tfrecord.h"

#include <bit>

#include "isa-l/crc.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kCrcBytes = 4;
constexpr int64_t kHeaderBytes = kLengthBytes + kCrcBytes;

class MaskedCrc {
 public:
  MaskedCrc& Add(std::string_view bytes) {
    state_ = crc32_iscsi(reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data())),
                         static_cast<int>(bytes.size()), state_);
    return *this;
  }
  uint32_t value() const { return std::rotr(~state_, 15) + 0xa282ead8; }

 private:
  uint32_t state_ = 0xffffffff;
};

class TfRecord : public Format {
 public:
  absl::Status Scan(const v1::Source&, const Input& input, ByteRange piece,
                    SampleSink sink) const override {
    Window window(input);
    for (int64_t at = piece.begin; at < piece.end;) {
      const auto damaged = [&](const char* what) {
        return input.ErrorAt(at, absl::StrCat("the checksum of the record's ", what,
                                              " is wrong. The file is damaged or not a TFRecord "
                                              "file; copy or write it again"));
      };
      PTC_ASSIGN_OR_RETURN(std::string_view bytes, window.At(at, kHeaderBytes));
      const int64_t left = piece.end - at - kHeaderBytes - kCrcBytes;
      if (left < 0) return input.Truncated(at, "a record");
      if (!LooksLikeTfRecord(bytes)) return damaged("length");
      if (LoadAt<uint64_t>(bytes, 0) > left) return input.Truncated(at, "a record");

      const int64_t data_end = at + kHeaderBytes + LoadAt<int64_t>(bytes, 0);
      MaskedCrc crc;
      for (int64_t from = at + kHeaderBytes; from < data_end; from += std::ssize(bytes)) {
        PTC_ASSIGN_OR_RETURN(bytes, window.At(from, 1));
        bytes = bytes.substr(0, data_end - from);
        crc.Add(bytes);
      }
      PTC_ASSIGN_OR_RETURN(bytes, window.At(data_end, kCrcBytes));
      if (crc.value() != LoadAt<uint32_t>(bytes, 0)) return damaged("data");
      PTC_RETURN_IF_ERROR(sink({at, data_end + kCrcBytes}, 0));
      at = data_end + kCrcBytes;
    }
    return absl::OkStatus();
  }
};

}  // namespace

const Format& TfRecordFormat() {
  static const TfRecord format;
  return format;
}

bool LooksLikeTfRecord(std::string_view head) {
  return head.size() >= kHeaderBytes && MaskedCrc().Add(head.substr(0, kLengthBytes)).value() ==
                                            LoadAt<uint32_t>(head, kLengthBytes);
}

}  // namespace ptc::dataset
