// Keeps a job's stored record small, however many nodes the job has. No I/O.
//
// Every save rewrites the record, and every node is sent each version. Its lists of devices and
// holders grow with the job, but seldom change. So they are stored beside it, under their hash.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// Serialized TextLists, by their ContentHash.
using TextLists = std::map<std::string, std::shared_ptr<const std::string>>;

// Takes the long texts and lists of texts out of the record's generations, snapshots, pins and
// rescale, and leaves their hashes in their place.
TextLists Pack(v1::JobRecord& job);

// Undoes Pack, and returns what that did. `find` is asked once for each hash.
using FindList = absl::FunctionRef<absl::StatusOr<TextLists::mapped_type>(const std::string& hash)>;
absl::StatusOr<TextLists> Unpack(v1::JobRecord& job, FindList find);

}  // namespace ptc
