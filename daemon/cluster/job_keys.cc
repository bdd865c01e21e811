#include "daemon/cluster/job_keys.h"

#include "absl/strings/str_format.h"
#include "daemon/base/checksum.h"
#include "ptc/status.h"

namespace ptc {

std::string CreatedKey(const std::string& uid) { return "ptc/created/" + uid; }

std::string DataPrefix(const std::string& uid) { return "ptc/job-data/" + uid + "/"; }

std::string CoordinatorKey(const std::string& uid) { return DataPrefix(uid) + "coordinator"; }

std::string BlobPrefix(const std::string& uid, const std::string& hash) {
  return DataPrefix(uid) + "blobs/" + hash + "/";
}

absl::Status WriteBlob(Catalog& catalog, const std::string& prefix, const std::string& content) {
  constexpr size_t kPieceBytes = 1 << 20;
  for (size_t offset = 0; offset < content.size(); offset += kPieceBytes) {
    const std::string key = absl::StrFormat("%s%06d", prefix, offset / kPieceBytes);
    PTC_RETURN_IF_ERROR(
        catalog.Commit({.puts = {{key, content.substr(offset, kPieceBytes)}}}).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadBlob(Catalog& catalog, const std::string& prefix,
                                     const std::string& hash) {
  PTC_ASSIGN_OR_RETURN(const Catalog::Listing pieces, catalog.List(prefix));
  std::string content;
  for (const Catalog::Entry& piece : pieces.entries) content += piece.value;
  if (ContentHash(content) != hash) {
    return absl::DataLossError(
        absl::StrFormat("%s is missing from the catalog, or damaged", prefix));
  }
  return content;
}

}  // namespace ptc
