// Writes and reads the messages of records.proto with their version.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace ptc {

inline constexpr int kRecordVersion = 1;

template <typename Record>
std::string Encode(Record record) {
  record.set_version(kRecordVersion);
  return record.SerializeAsString();
}

// `what` names the record in errors.
template <typename Record>
absl::StatusOr<Record> Decode(const std::string& text, const std::string& what) {
  Record record;
  if (!record.ParseFromString(text) || record.version() < 1) {
    return absl::DataLossError(absl::StrCat(what, " is damaged"));
  }
  if (record.version() > kRecordVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat(what, " has format version ", record.version(), ", and this ptcd reads up to ",
                     kRecordVersion, "; upgrade it"));
  }
  return record;
}

}  // namespace ptc
