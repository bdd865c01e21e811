#include "daemon/dataset/formats/tar_members.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "absl/strings/str_format.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

struct Field {
  size_t offset;
  size_t size;

  std::string_view In(std::string_view block) const { return block.substr(offset, size); }
};
constexpr Field kName = {0, 100};
constexpr Field kSize = {124, 12};
constexpr Field kChecksum = {148, 8};
constexpr Field kMagic = {257, 8};
constexpr Field kPrefix = {345, 155};
constexpr size_t kTypeOffset = 156;
constexpr std::string_view kPosixMagic = {"ustar\00000", kMagic.size};
constexpr int64_t kMaxExtensionBytes = 1 << 20;

std::string_view UpToNul(std::string_view text) { return text.substr(0, text.find('\0')); }

int64_t Padded(int64_t size) {
  return (size + kTarBlockBytes - 1) / kTarBlockBytes * kTarBlockBytes;
}

std::optional<int64_t> ParseDigits(std::string_view text, int base) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) return std::nullopt;
  return value;
}

std::optional<int64_t> ParseNumber(std::string_view field) {
  if (field.starts_with('\x80')) {
    int64_t value = 0;
    for (const unsigned char byte : field.substr(1)) {
      if (value >> 55 != 0) return std::nullopt;
      value = value << 8 | byte;
    }
    return value;
  }
  field = UpToNul(field);
  while (field.starts_with(' ')) field.remove_prefix(1);
  while (field.ends_with(' ')) field.remove_suffix(1);
  return field.empty() ? 0 : ParseDigits(field, 8);
}

// Some old writers summed signed bytes.
template <typename Byte>
int64_t Checksum(std::string_view block) {
  int sum = ' ' * kChecksum.size;
  for (const char byte : block) sum += static_cast<Byte>(byte);
  for (const char byte : kChecksum.In(block)) sum -= static_cast<Byte>(byte);
  return sum;
}

std::string NameIn(std::string_view block) {
  std::string name(UpToNul(kName.In(block)));
  // GNU headers keep other fields where the prefix would be.
  const std::string_view prefix = UpToNul(kPrefix.In(block));
  if (kMagic.In(block) != kPosixMagic || prefix.empty()) return name;
  return std::string(prefix) + "/" + name;
}

// What extension headers say about the next member.
struct Extensions {
  std::optional<int64_t> begin;
  std::optional<std::string> name;
  std::optional<int64_t> size;
  std::string records;
  bool sparse = false;

  // Each record is "LENGTH key=value\n".
  bool AddPax(std::string_view text) {
    while (!text.empty() && text.front() != '\0') {
      const size_t space = text.find(' ');
      const size_t length = ParseDigits(text.substr(0, space), 10).value_or(0);
      const size_t equals = text.find('=');
      if (space >= equals || equals >= length || length > text.size() || text[length - 1] != '\n') {
        return false;
      }
      const std::string_view key = text.substr(space + 1, equals - space - 1);
      const std::string_view value = text.substr(equals + 1, length - equals - 2);
      if (key == "path") {
        name = value;
      } else {
        records += text.substr(0, length);
      }
      if (key == "size") {
        size = ParseDigits(value, 10);
        if (!size) return false;
      }
      sparse |= key.starts_with("GNU.sparse.");
      text.remove_prefix(length);
    }
    return true;
  }
};

absl::Status Damaged(const Input& input, int64_t at, const char* what) {
  return input.ErrorAt(
      at, absl::StrCat(what, ". The file is damaged or not a tar archive; copy or write it again"));
}

absl::Status ReadExtension(const Input& input, Window& window, int64_t at, char type, int64_t size,
                           Extensions& next) {
  if (size > kMaxExtensionBytes) return Damaged(input, at, "an extension header is over 1 MiB");
  PTC_ASSIGN_OR_RETURN(std::string_view text, window.At(at + kTarBlockBytes, size));
  text = text.substr(0, size);
  if (!next.begin) next.begin = at;
  if (type == 'L') next.name = UpToNul(text);
  if (type == 'x' && !next.AddPax(text)) return Damaged(input, at, "a pax header is malformed");
  return absl::OkStatus();
}

}  // namespace

bool IsTarHeader(std::string_view block) {
  if (block.size() < kTarBlockBytes) return false;
  block = block.substr(0, kTarBlockBytes);
  const std::optional<int64_t> stored = ParseNumber(kChecksum.In(block));
  return stored == Checksum<unsigned char>(block) || stored == Checksum<signed char>(block);
}

absl::Status ForEachTarMember(const Input& input, ByteRange range,
                              absl::FunctionRef<absl::Status(const TarMember&)> visit) {
  // Small, since most of what follows a header is skipped.
  Window window(input, 16 << 10);
  Extensions next;
  for (int64_t at = range.begin; at < range.end;) {
    PTC_ASSIGN_OR_RETURN(std::string_view block, window.At(at, kTarBlockBytes));
    block = block.substr(0, kTarBlockBytes);
    if (block.find_first_not_of('\0') == std::string_view::npos && !next.begin) {
      at += kTarBlockBytes;
      continue;
    }
    if (block.size() < kTarBlockBytes) return input.Truncated(at, "a tar header");
    if (!IsTarHeader(block)) return Damaged(input, at, "the header's checksum is wrong");

    const char type = block[kTypeOffset];
    const bool extension = type == 'L' || type == 'K' || type == 'x';
    std::optional<int64_t> size = ParseNumber(kSize.In(block));
    if (!extension && next.size) size = next.size;
    // Links, devices and folders have no data, whatever their size says.
    if (type >= '1' && type <= '6') size = 0;
    if (!size) return Damaged(input, at, "the header's size is not a number");
    const int64_t left = range.end - at - kTarBlockBytes;
    if (*size > left || Padded(*size) > left) {
      return input.Truncated(at, absl::StrFormat("the member '%s'", NameIn(block)));
    }
    const int64_t end = at + kTarBlockBytes + Padded(*size);

    if (extension) {
      PTC_RETURN_IF_ERROR(ReadExtension(input, window, at, type, *size, next));
    } else if (type == 'S' || next.sparse) {
      return input.ErrorAt(at, "the member is sparse. Write the archive again without --sparse");
    } else {
      std::string name = next.name ? *std::move(next.name) : NameIn(block);
      const bool regular = type == '0' || type == '7' || (type == '\0' && !name.ends_with('/'));
      PTC_RETURN_IF_ERROR(visit({std::move(name),
                                 regular,
                                 type == '1' || type == '2',
                                 {next.begin.value_or(at), end},
                                 at,
                                 std::move(next.records)}));
      next = {};
    }
    at = end;
  }
  return next.begin ? input.Truncated(*next.begin, "a member's headers") : absl::OkStatus();
}

std::string TarRenaming(const TarMember& member, const std::string& name) {
  // A record's length counts its own digits.
  const std::string rest = absl::StrCat(" path=", name, "\n");
  size_t length = rest.size();
  while (length != rest.size() + absl::StrCat(length).size()) ++length;
  std::string records = absl::StrCat(member.pax_records, length, rest);

  std::string block(kTarBlockBytes, '\0');
  const auto set = [&](Field field, std::string_view text) {
    block.replace(field.offset, text.size(), text);
  };
  set(kName, "././@PaxHeader");
  set(kSize, absl::StrFormat("%011o", records.size()));
  set(kMagic, kPosixMagic);
  block[kTypeOffset] = 'x';
  set(kChecksum, absl::StrFormat("%07o", Checksum<unsigned char>(block)));
  records.resize(Padded(std::ssize(records)));
  return block + records;
}

}  // namespace ptc::dataset
