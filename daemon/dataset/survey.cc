#include "daemon/dataset/survey.h"

#include "absl/strings/str_format.h"
#include "daemon/dataset/formats/lines.h"
#include "ptc/status.h"

namespace ptc::dataset {

absl::StatusOr<const Format*> FindFormat(const std::string& name) {
  if (name == "text") return &TextFormat();
  if (name == "jsonl") return &JsonlFormat();
  return absl::InvalidArgumentError(
      absl::StrFormat("there is no format '%s'. The formats are: jsonl, text", name));
}

absl::StatusOr<v1::Sources> Survey(const std::vector<std::string>& paths,
                                   const v1::DatasetOptions& options, OpenPath open) {
  v1::Sources sources;
  sources.set_version(kSourcesVersion);
  sources.set_format(options.format());
  for (const std::string& path : paths) {
    PTC_ASSIGN_OR_RETURN(const InputPtr input, open(path));
    if (input->size() == 0) continue;
    if (sources.format().empty()) {
      PTC_ASSIGN_OR_RETURN(const std::string head, input->ReadUpTo(0, 4096));
      sources.set_format(ExtensionOf(path) == ".jsonl" || LooksLikeJsonl(head) ? "jsonl" : "text");
    }
    PTC_ASSIGN_OR_RETURN(const Format* format, FindFormat(sources.format()));
    PTC_RETURN_IF_ERROR(format->Describe(*input, open, sources));
  }
  if (sources.files().empty()) return absl::InvalidArgumentError("all of the files are empty");
  sources.set_extension(sources.format() == "text" ? ".txt" : ".jsonl");
  return sources;
}

}  // namespace ptc::dataset
