#include "client/ptcctl/spec_file.h"

#include <utility>

#include "absl/strings/strip.h"
#include "client/ptcctl/output.h"
#include "client/ptcctl/read_file.h"
#include "ptc/layout/builtin_specs.h"
#include "ptc/status.h"

namespace ptc::ctl {

absl::StatusOr<SpecFile> LoadSpecFile(const std::string& path) {
  absl::string_view name = path;
  PTC_ASSIGN_OR_RETURN(std::string text, absl::ConsumePrefix(&name, "builtin:")
                                             ? BuiltinSpec(name)
                                             : ReadFile("spec", path, kMaxSpecBytes));
  // To the daemon, no text means that no spec was given.
  if (text.empty()) return absl::InvalidArgumentError("the spec " + path + " is empty");
  absl::StatusOr<Spec> spec = ParseSpec(text);
  if (!spec.ok()) return WithContext(spec.status(), "spec " + path);
  for (const std::string& warning : spec->Warnings(spec->tensors())) {
    PrintNote(absl::StrCat("warning: spec ", path, ": ", warning));
  }
  return SpecFile{std::move(text), *std::move(spec)};
}

absl::StatusOr<std::string> ReadSpecFile(const std::string& path) {
  PTC_ASSIGN_OR_RETURN(SpecFile file, LoadSpecFile(path));
  return std::move(file.text);
}

}  // namespace ptc::ctl
