#include "client/ptcctl/spec_file.h"

#include "client/ptcctl/read_file.h"
#include "ptc/spec.h"
#include "ptc/status.h"

namespace ptc::ctl {

absl::StatusOr<std::string> ReadSpecFile(const std::string& path) {
  PTC_ASSIGN_OR_RETURN(std::string text, ReadFile("spec", path, kMaxSpecBytes));
  // To the daemon, no text means that no spec was given.
  if (text.empty()) return absl::InvalidArgumentError("the spec " + path + " is empty");
  return text;
}

}  // namespace ptc::ctl
