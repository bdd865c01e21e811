#include "daemon/dataset/formats/npy.h"

#include <unistr.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/dataset/formats/npy_header.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kLengthOffset = 8;
constexpr int64_t kMaxHeaderBytes = 1 << 20;
constexpr int64_t kAlignment = 64;

int64_t TextOffset(int version) { return kLengthOffset + (version == 1 ? 2 : 4); }

bool IsAscii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

// Each byte of Latin-1 is its own code point, and takes at most two in UTF-8.
std::string Latin1ToUtf8(std::string_view text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  const std::vector<uint32_t> points(bytes, bytes + text.size());
  std::string converted(2 * text.size(), '\0');
  size_t size = converted.size();
  u32_to_u8(points.data(), points.size(), reinterpret_cast<uint8_t*>(converted.data()), &size);
  converted.resize(size);
  return converted;
}

// Sets `data` to where the array begins.
absl::StatusOr<NpyHeader> ReadHeader(const Input& input, int64_t& data) {
  PTC_ASSIGN_OR_RETURN(const std::string head, input.ReadUpTo(0, TextOffset(2)));
  if (!LooksLikeNpy(head)) {
    return input.ErrorAt(0,
                         "this is not a .npy file. Save it with numpy.save, or name its --format");
  }
  if (head.size() < TextOffset(2)) return input.Truncated(0, "the header");
  const int version = static_cast<unsigned char>(head[kMagic.size()]);
  const int64_t length =
      version == 1 ? LoadAt<uint16_t>(head, kLengthOffset) : LoadAt<uint32_t>(head, kLengthOffset);
  if (version < 1 || version > 3 || length > kMaxHeaderBytes) {
    return input.ErrorAt(kMagic.size(),
                         absl::StrFormat("a header of version %d and %d bytes is not supported. "
                                         "Save the array again with numpy.save",
                                         version, length));
  }
  data = TextOffset(version) + length;
  if (data > input.size()) return input.Truncated(0, "the header");
  PTC_ASSIGN_OR_RETURN(const std::string text, input.ReadUpTo(TextOffset(version), length));
  absl::StatusOr<NpyHeader> header = ParseNpyHeader(version == 3 ? text : Latin1ToUtf8(text));
  if (header.ok()) return header;
  return input.ErrorAt(TextOffset(version), std::string(header.status().message()));
}

template <typename Sizes>
std::string Tuple(int64_t first, const Sizes& rest) {
  return absl::StrFormat("(%d,%s%s)", first, rest.empty() ? "" : " ", absl::StrJoin(rest, ", "));
}

class Npy : public Format {
 public:
  absl::Status Describe(const Input& input, OpenPath, v1::Sources& sources) const override {
    int64_t data = 0;
    PTC_ASSIGN_OR_RETURN(const NpyHeader header, ReadHeader(input, data));
    const auto refuse = [&](const std::string& problem) { return input.ErrorAt(0, problem); };
    if (header.shape.empty()) return refuse("a 0-d array has no rows. Save it with reshape(1)");
    const int64_t rows = header.shape.front();
    const std::vector<int64_t> row_shape(header.shape.begin() + 1, header.shape.end());
    if (header.fortran_order &&
        std::ranges::count_if(header.shape, [](auto n) { return n > 1; }) > 1) {
      return refuse(
          "the array is in Fortran order, so its rows are not contiguous. Save "
          "numpy.ascontiguousarray of it");
    }
    const absl::StatusOr<int64_t> row_bytes = ArrayBytes(header.item_bytes, row_shape);
    if (!row_bytes.ok()) return refuse(std::string(row_bytes.status().message()));
    if (__int128{rows} * *row_bytes > input.size() - data)
      return input.Truncated(data, "the array");
    if (const int64_t end = data + rows * *row_bytes; end < input.size()) {
      return input.ErrorAt(end, "bytes follow the array. Save each array in a file of its own");
    }
    if (rows == 0) return absl::OkStatus();
    if (*row_bytes == 0) return refuse("the array's rows are empty. Leave the file out");

    if (sources.files().empty()) {
      sources.set_dtype(header.descr);
      sources.mutable_row_shape()->Add(row_shape.begin(), row_shape.end());
    } else if (header.descr != sources.dtype() ||
               !std::ranges::equal(row_shape, sources.row_shape())) {
      return refuse(absl::StrFormat(
          "the array is %s %s, but %s is %s %s. Give the files one dtype and row shape, or add "
          "them as two datasets",
          header.descr, Tuple(rows, row_shape), sources.files(0).path(), sources.dtype(),
          Tuple(sources.files(0).samples(), sources.row_shape())));
    }
    SetStrided(AddSource(input, sources), rows, data, *row_bytes, *row_bytes);
    return absl::OkStatus();
  }

  absl::StatusOr<Part> Assemble(const v1::Sources& sources, absl::Span<const Sample> samples,
                                OpenSource) const override {
    std::string text =
        absl::StrFormat("{'descr': %s, 'fortran_order': False, 'shape': %s, }", sources.dtype(),
                        Tuple(std::ssize(samples), sources.row_shape()));
    // The oldest version that can hold it, which the most readers know.
    int version = text.size() + kAlignment > std::numeric_limits<uint16_t>::max() ? 2 : 1;
    if (!std::ranges::all_of(text, IsAscii)) version = 3;
    text.append(kAlignment - 1 - (TextOffset(version) + text.size()) % kAlignment, ' ');
    text += '\n';

    std::string header(kMagic);
    AppendInteger<uint16_t>(header, version);
    AppendInteger<uint32_t>(header, text.size());
    header.resize(TextOffset(version));
    return JoinSamples(samples, header + text);
  }
};

}  // namespace

const Format& NpyFormat() {
  static const Npy format;
  return format;
}

bool LooksLikeNpy(std::string_view head) { return head.starts_with(kMagic); }

}  // namespace ptc::dataset
