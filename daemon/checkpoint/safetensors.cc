#include "daemon/checkpoint/safetensors.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"
#include "ptc/layout/json_field.h"
#include "ptc/status.h"

namespace ptc::checkpoint {
namespace {

constexpr int64_t kLengthBytes = 8;
// The format's own limit.
constexpr int64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kMaxNumber = int64_t{1} << 52;
constexpr char kMetadataKey[] = "__metadata__";

// What a file that does not begin like safetensors is likely to be.
std::string Diagnose(const std::string& start) {
  if (start.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer. Fetch the file with `git lfs pull`";
  }
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) {
    return "it looks like a file of torch.save. Convert it with safetensors.torch.save_file";
  }
  if (start.starts_with("GGUF")) return "it is GGUF";
  if (start.starts_with("\x1f\x8b")) return "it is compressed with gzip. Unpack it";
  return "it does not begin with a length and a JSON object";
}

absl::StatusOr<std::string> ReadJson(const dataset::Input& file) {
  PTC_ASSIGN_OR_RETURN(const std::string start, file.ReadUpTo(0, 32));
  if (start.size() <= kLengthBytes) return file.Truncated(0, "its header");
  if (start.find('{', kLengthBytes) != kLengthBytes) {
    return absl::InvalidArgumentError(file.path() + " is not safetensors: " + Diagnose(start));
  }
  const auto length = dataset::LoadAt<uint64_t>(start, 0);
  if (length < 2 || length > kMaxHeaderBytes) {
    return file.ErrorAt(0, absl::StrFormat("the header claims %d bytes; it must have 2 to %d",
                                           length, kMaxHeaderBytes));
  }
  if (kLengthBytes + length > file.size()) return file.Truncated(kLengthBytes, "its header");
  return file.ReadUpTo(kLengthBytes, length);
}

std::vector<int64_t> ReadNumbers(const JsonField& list, size_t max_count) {
  if (!list.is_list()) list.Fail("must be a list of numbers");
  std::vector<int64_t> numbers;
  for (const JsonField& item : list.Items(max_count))
    numbers.push_back(item.Integer(0, kMaxNumber));
  return numbers;
}

// The offset is from the start of the data.
absl::StatusOr<StoredTensor> ReadEntry(const std::string& name, const JsonField& entry) {
  PTC_RETURN_IF_ERROR(CheckTensorName(name));
  if (!entry.is_object()) entry.Fail("must be an object with dtype, shape and data_offsets");
  const std::string dtype_name = entry["dtype"].String();
  const absl::StatusOr<DType> dtype = ParseDType(dtype_name);
  if (!dtype.ok() || ToString(*dtype) != dtype_name) {
    entry.Fail(absl::StrFormat("the dtype '%s' is not one of safetensors' whole-byte dtypes",
                               absl::CHexEscape(dtype_name.substr(0, 40))));
  }
  const std::vector<int64_t> shape = ReadNumbers(entry["shape"], kMaxDimensions);
  const std::vector<int64_t> offsets = ReadNumbers(entry["data_offsets"], 2);
  if (offsets.size() != 2) entry.Fail("data_offsets must be a begin and an end");
  PTC_RETURN_IF_ERROR(entry.status());

  Tensor tensor{name, *dtype, Dims(shape.begin(), shape.end())};
  PTC_RETURN_IF_ERROR(WithContext(CheckShape(tensor.shape, ElementBytes(*dtype)), entry.place()));
  if (offsets[1] - offsets[0] != tensor.SizeBytes()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "'%s' is %s %s, which takes %d bytes, but its data_offsets are [%d, %d]", name, dtype_name,
        ToString(tensor.shape), tensor.SizeBytes(), offsets[0], offsets[1]));
  }
  return StoredTensor{std::move(tensor), offsets[0]};
}

absl::StatusOr<std::vector<StoredTensor>> ReadEntries(const std::string& json) {
  PTC_ASSIGN_OR_RETURN(const JsonField root, JsonField::Parse(json));
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : root.Entries()) {
    if (name == kMetadataKey) continue;
    PTC_ASSIGN_OR_RETURN(tensors.emplace_back(), ReadEntry(name, entry));
  }
  PTC_RETURN_IF_ERROR(root.status());
  return tensors;
}

}  // namespace

absl::StatusOr<std::vector<StoredTensor>> ReadHeader(const dataset::Input& file) {
  PTC_ASSIGN_OR_RETURN(const std::string json, ReadJson(file));
  absl::StatusOr<std::vector<StoredTensor>> tensors = ReadEntries(json);
  if (!tensors.ok()) return WithContext(tensors.status(), "the header of " + file.path());
  std::ranges::sort(*tensors, {}, [](const StoredTensor& stored) {
    return std::pair(stored.offset_bytes, stored.tensor.SizeBytes());
  });

  const int64_t data_offset = kLengthBytes + std::ssize(json);
  int64_t end = data_offset;
  for (auto& [tensor, offset] : *tensors) {
    offset += data_offset;
    if (offset < end) return file.ErrorAt(offset, "'" + tensor.name + "' overlaps another tensor");
    if (offset > end) {
      return file.ErrorAt(end, absl::StrFormat("%d bytes before '%s' belong to no tensor",
                                               offset - end, tensor.name));
    }
    end += tensor.SizeBytes();
    if (end > file.size()) return file.Truncated(offset, "'" + tensor.name + "'");
  }
  if (end < file.size()) {
    return file.ErrorAt(end, absl::StrFormat("%d bytes follow the last tensor", file.size() - end));
  }
  return tensors;
}

absl::StatusOr<std::map<std::string, std::string>> ReadMetadata(const dataset::Input& file) {
  PTC_ASSIGN_OR_RETURN(const std::string json, ReadJson(file));
  PTC_ASSIGN_OR_RETURN(const JsonField root, JsonField::Parse(json));
  std::map<std::string, std::string> metadata;
  for (const auto& [key, value] : root[kMetadataKey].Entries()) {
    if (value.is_string()) metadata[key] = value.String();
  }
  return metadata;
}

absl::StatusOr<Header> MakeHeader(absl::Span<const Tensor> tensors,
                                  const std::map<std::string, std::string>& metadata) {
  // With the widest elements first, all tensors are aligned and there are no gaps.
  std::vector<int> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(
      order, {}, [&](int index) { return std::pair(-ElementBytes(tensors[index].dtype), index); });

  Header header{.offsets_bytes = std::vector<int64_t>(tensors.size())};
  nlohmann::json json = {{kMetadataKey, metadata}};
  int64_t end = 0;
  for (const int index : order) {
    const Tensor& tensor = tensors[index];
    if (json.contains(tensor.name)) {
      return absl::InvalidArgumentError("safetensors cannot hold the name '" + tensor.name + "'");
    }
    header.offsets_bytes[index] = end;
    json[tensor.name] = {{"dtype", ToString(tensor.dtype)},
                         {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                         {"data_offsets", {end, end + tensor.SizeBytes()}}};
    end += tensor.SizeBytes();
  }
  std::string text = json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  text.append(-text.size() % kLengthBytes, ' ');
  if (text.size() > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d tensors are too many for one safetensors file", tensors.size()));
  }
  dataset::AppendInteger<uint64_t>(header.bytes, text.size());
  header.bytes += text;
  for (int64_t& offset : header.offsets_bytes) offset += std::ssize(header.bytes);
  header.file_bytes = std::ssize(header.bytes) + end;
  return header;
}

}  // namespace ptc::checkpoint
