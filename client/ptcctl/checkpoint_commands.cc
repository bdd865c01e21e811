#include <filesystem>

#include "absl/strings/str_format.h"
#include "client/ptcctl/checkpoint_client.h"
#include "client/ptcctl/commands.h"
#include "ptc/status.h"
#include "ptc/url.h"

namespace ptc::ctl {
namespace {

// `path` is the request's. `verb` and `direction` are as in "Imported ... from".
template <typename Request>
absl::StatusOr<Output> Transfer(const DaemonAddress& daemon, const Request& request,
                                std::string& path, const char* verb, const char* direction) {
  PTC_RETURN_IF_ERROR(CheckNotUrl(path));
  std::error_code error;
  path = std::filesystem::absolute(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot use that path");
  PTC_ASSIGN_OR_RETURN(const v1::CheckpointSummary summary, Call(daemon, request));
  Output output;
  output.json = {{"job", request.job()},
                 {"step", summary.step()},
                 {"path", summary.path()},
                 {"tensors", summary.tensors()},
                 {"size_bytes", summary.size_bytes()},
                 {"notes", std::vector(summary.notes().begin(), summary.notes().end())}};
  output.text = absl::StrFormat(
      "%s step %d of job '%s' %s %s: %s, %s\n", verb, summary.step(), request.job(), direction,
      summary.path(), Count(summary.tensors(), "tensor"), FormatBytes(summary.size_bytes()));
  if (!summary.files().empty()) {
    output.json["files"] = std::vector(summary.files().begin(), summary.files().end());
  }
  for (const std::string& file : summary.files()) {
    if (file != summary.path()) output.text += "Also wrote " + file + "\n";
  }
  for (const std::string& note : summary.notes()) output.text += "Note: " + note + "\n";
  return output;
}

class Import final : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Add("JOB", *request_.mutable_job(), "A job that has no snapshot");
    flags.Add("PATH", *request_.mutable_path(),
              "A safetensors file or a Hugging Face folder, under a --data-root of the daemon");
    flags.Add("--prefix TEXT", *request_.mutable_prefix(),
              "Put this, such as 'model.', before every name");
  }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    return Transfer(daemon, request_, *request_.mutable_path(), "Imported", "from");
  }

 private:
  v1::ImportRequest request_;
};

class Export final : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Add("JOB", *request_.mutable_job(), "The job, which may go on training");
    flags.Add("DIR", *request_.mutable_dir(),
              "Gets model.safetensors; under a --data-root of the daemon");
    flags.Add("--step N", step_, "Of a snapshot that the job keeps; by default the latest");
    flags.Add("--prefix TEXT", *request_.mutable_prefix(),
              "Write only names that begin with this, and remove it");
    flags.Add("--overwrite", overwrite_, "Replace the model that is there, even a sharded one");
    flags.Add("--verbatim", verbatim_,
              "Write one file with every name as it is saved, those of tied weights too");
  }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    if (step_) request_.set_step(*step_);
    request_.set_overwrite(overwrite_);
    request_.set_as_model(!verbatim_);
    return Transfer(daemon, request_, *request_.mutable_dir(), "Exported", "to");
  }

 private:
  v1::ExportRequest request_;
  std::optional<int64_t> step_;
  bool overwrite_ = false;
  bool verbatim_ = false;
};

}  // namespace

void AddCheckpointCommands(CommandLine& line) {
  line.Add("import", "Start a job from safetensors files", "import gpt /data/gpt2 --prefix model.",
           std::make_unique<Import>());
  line.Add("export", "Write a job's state as a safetensors file",
           "export gpt /data/out --prefix model.", std::make_unique<Export>());
}

}  // namespace ptc::ctl
