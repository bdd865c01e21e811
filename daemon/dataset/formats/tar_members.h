// The members of a tar archive.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "daemon/dataset/input.h"

namespace ptc::dataset {

inline constexpr int64_t kTarBlockBytes = 512;

struct TarMember {
  std::string name;
  bool regular = false;
  // Hard or symbolic.
  bool link = false;
  // From its first extension header to the end of its padding.
  ByteRange range;
  // Where its own header is.
  int64_t header = 0;
  // Its pax records, other than the name.
  std::string pax_records;
};

// Visits the members in `range`, which begins with a header. Like tar --ignore-zeros, it reads on
// after an end marker, since joining archives with cat leaves some within.
absl::Status ForEachTarMember(const Input& input, ByteRange range,
                              absl::FunctionRef<absl::Status(const TarMember&)> visit);

// Whether `block` is a header with the right checksum.
bool IsTarHeader(std::string_view block);

// What to put before `member`'s own header, in place of its extension headers, to rename it.
std::string TarRenaming(const TarMember& member, const std::string& name);

}  // namespace ptc::dataset
