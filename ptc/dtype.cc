#include "ptc/dtype.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace ptc {
namespace {

struct Facts {
  const char* name;
  int bytes;
  // As PyTorch, numpy and JAX call it.
  const char* long_name;
  const char* nickname = nullptr;
};

// In the order of DType.
constexpr std::array<Facts, 19> kFacts = {{
    {"BOOL", 1, "bool"},
    {"U8", 1, "uint8"},
    {"I8", 1, "int8"},
    {"F8_E5M2", 1, "float8_e5m2"},
    {"F8_E4M3", 1, "float8_e4m3fn"},
    {"F8_E8M0", 1, "float8_e8m0fnu"},
    {"F8_E4M3FNUZ", 1, "float8_e4m3fnuz"},
    {"F8_E5M2FNUZ", 1, "float8_e5m2fnuz"},
    {"I16", 2, "int16"},
    {"U16", 2, "uint16"},
    {"F16", 2, "float16", "fp16"},
    {"BF16", 2, "bfloat16"},
    {"I32", 4, "int32"},
    {"U32", 4, "uint32"},
    {"F32", 4, "float32", "fp32"},
    {"C64", 8, "complex64"},
    {"F64", 8, "float64", "fp64"},
    {"I64", 8, "int64"},
    {"U64", 8, "uint64"},
}};
static_assert(kFacts.size() == static_cast<size_t>(DType::kU64) + 1);

}  // namespace

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  absl::string_view bare = absl::StripAsciiWhitespace(name);
  for (const char* module : {"torch.", "numpy.", "np."}) absl::ConsumePrefix(&bare, module);
  for (size_t index = 0; index < kFacts.size(); ++index) {
    for (const char* known :
         {kFacts[index].name, kFacts[index].long_name, kFacts[index].nickname}) {
      if (known != nullptr && absl::EqualsIgnoreCase(bare, known)) return static_cast<DType>(index);
    }
  }
  const auto format = [](std::string* out, const Facts& facts) { out->append(facts.name); };
  return absl::InvalidArgumentError(
      absl::StrCat("unknown dtype '", name, "'; use one of ", absl::StrJoin(kFacts, ", ", format)));
}

std::string ToString(DType dtype) { return kFacts[static_cast<size_t>(dtype)].name; }

int ElementBytes(DType dtype) { return kFacts[static_cast<size_t>(dtype)].bytes; }

}  // namespace ptc
