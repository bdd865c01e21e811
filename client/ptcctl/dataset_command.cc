#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/ptcctl/commands.h"
#include "client/ptcctl/dataset_output.h"
#include "client/ptcctl/indexing_bar.h"
#include "client/ptcctl/scheduler_client.h"
#include "ptc/status.h"
#include "ptc/url.h"

namespace ptc::ctl {
namespace {

absl::StatusOr<v1::BatchChange> ParseBatchChange(const std::string& text) {
  const std::vector<std::string> fields = absl::StrSplit(text, ':');
  int64_t step = 0;
  int64_t global_batch = 0;
  if (fields.size() != 2 || !absl::SimpleAtoi(fields[0], &step) ||
      !absl::SimpleAtoi(fields[1], &global_batch)) {
    return absl::InvalidArgumentError("--global-batch-at: '" + text + "' is not STEP:N");
  }
  v1::BatchChange change;
  change.set_step(step);
  change.set_global_batch(global_batch);
  return change;
}

// Links and ".." are left to the daemon, whose files may not be visible from here.
absl::StatusOr<std::string> MakeAbsolute(const std::string& path) {
  PTC_RETURN_IF_ERROR(CheckNotUrl(path));
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot use the path '" + path + "'");
  std::filesystem::path plain;
  for (const std::filesystem::path& part : absolute) {
    if (part != "." && !part.empty()) plain /= part;
  }
  return plain.string();
}

class AddDataset final : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Add("JOB", *request_.mutable_job(), "The job that reads it");
    flags.Add("NAME", *request_.mutable_name(), "Its name in the mount");
    flags.Add("PATH", paths_, "Files or folders under a --data-root of the daemons");
    flags.Add("--global-batch N", global_batch_, "Samples per step, over all ranks").Required();
    flags.Add("--global-batch-at STEP:N", batch_changes_, "Change it from a step on; repeatable");
    flags.Add("--format FORMAT", *request_.mutable_options()->mutable_format(),
              "Detected by default");
    flags.Add("--record-bytes N", record_bytes_, "The size of a sample in the format 'fixed'");
    flags.Add("--sequence-length N", sequence_length_, "Cut the format 'megatron' into windows");
    flags.Add("--seed S", seed_, "Of the shuffle; 0 by default");
    flags.Add("--epochs E", epochs_, "1 by default");
    flags.Add("--no-shuffle", no_shuffle_, "Keep the order of the files");
    flags.Add("--shuffle-block N", shuffle_block_, "Read runs of N samples at about the same time");
    flags.Add("--first-step N", first_step_, "Of the first batch; by default the job's latest");
  }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    v1::DatasetOptions& options = *request_.mutable_options();
    for (const std::string& path : paths_) {
      PTC_ASSIGN_OR_RETURN(*options.add_paths(), MakeAbsolute(path));
    }
    for (const std::string& change : batch_changes_) {
      PTC_ASSIGN_OR_RETURN(*options.add_batch_changes(), ParseBatchChange(change));
    }
    options.set_global_batch(*global_batch_);
    options.set_seed(seed_);
    options.set_no_shuffle(no_shuffle_);
    options.set_shuffle_block(shuffle_block_.value_or(0));
    options.set_record_bytes(record_bytes_.value_or(0));
    options.set_sequence_length(sequence_length_.value_or(0));
    if (epochs_) options.set_epochs(*epochs_);
    if (first_step_) options.set_first_step(*first_step_);
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    const IndexingBar bar(*client, request_);
    PTC_ASSIGN_OR_RETURN(const v1::Dataset dataset, client->AddDataset(request_));
    return DescribeDataset(dataset);
  }

 private:
  v1::AddDatasetRequest request_;
  std::vector<std::string> paths_;
  std::vector<std::string> batch_changes_;
  std::optional<int64_t> global_batch_;
  std::optional<int64_t> epochs_;
  std::optional<int64_t> first_step_;
  std::optional<int64_t> shuffle_block_;
  std::optional<int64_t> record_bytes_;
  std::optional<int64_t> sequence_length_;
  uint64_t seed_ = 0;
  bool no_shuffle_ = false;
};

}  // namespace

void AddDatasetCommand(CommandLine& line) {
  line.AddGroup("dataset", "The data that jobs read through the mount");
  line.Add("dataset add", "Index files and give them to a job",
           "dataset add gpt text /data/corpus --global-batch 512 --epochs 3",
           std::make_unique<AddDataset>());
}

}  // namespace ptc::ctl
