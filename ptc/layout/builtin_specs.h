// Specs of well-known models.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ptc {

// The JSON text of a built-in spec, such as "llama3-8b", or "llama,layers=4,dtype=F32,shard=fsdp"
// with options. An error lists the names, or the options, that there are.
absl::StatusOr<std::string> BuiltinSpec(absl::string_view name_and_options);

}  // namespace ptc
