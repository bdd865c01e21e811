// The libFuzzer target of the format named by PTC_FUZZ_FORMAT; see fuzz.py.
#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/strings/str_format.h"
#include "daemon/dataset/formats/json_syntax.h"
#include "nlohmann/json.hpp"
#include "tests/daemon/dataset/parser_check.h"

namespace {

// Hardly any mutation would get past the checksums of the headers.
void RepairTarChecksums(std::string& bytes) {
  for (size_t at = 0; at + 512 <= bytes.size(); at += 512) {
    if (bytes.compare(at + 257, 5, "ustar") != 0) continue;
    bytes.replace(at + 148, 8, 8, ' ');
    int sum = 0;
    for (const unsigned char byte : bytes.substr(at, 512)) sum += byte;
    bytes.replace(at + 148, 7, absl::StrFormat("%07o", sum));
  }
}

// nlohmann's parser stops at a NUL and skips a byte-order mark, which ours leaves to its caller.
bool RefusesValidJson(const std::string& text) {
  return text.find('\0') == std::string::npos && !text.starts_with('\xef') &&
         nlohmann::json::accept(text) && ptc::dataset::FindJsonError(text);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const char* chosen = std::getenv("PTC_FUZZ_FORMAT");
  const std::string format = chosen == nullptr ? "" : chosen;
  std::string bytes(data, size);
  if (format == "tar") RepairTarChecksums(bytes);
  absl::Status status = ptc::dataset::CheckParser(format, bytes).status();
  if (format == "jsonl" && RefusesValidJson(bytes))
    status = absl::InternalError("valid JSON fails");
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "%s\n", status.ToString());
  std::abort();
}
