#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/ptcctl/commands.h"
#include "client/ptcctl/dataset_output.h"
#include "client/ptcctl/plan_output.h"
#include "client/ptcctl/scheduler_client.h"
#include "client/ptcctl/spec_file.h"
#include "ptc/status.h"

namespace ptc::ctl {
namespace {

std::string StateOf(const v1::Job& job) {
  // A newer daemon may have more states.
  if (!v1::Job::State_IsValid(job.state())) return "unknown";
  return absl::AsciiStrToLower(v1::Job::State_Name(job.state()));
}

std::string LatestStepOf(const v1::Job& job) {
  return job.has_latest_step() ? absl::StrCat(job.latest_step()) : "none";
}

Output DescribeJob(const v1::Job& job) {
  const Output ranks = DescribeRanks(job.ranks());
  Json datasets = Json::array();
  std::string remarks;
  for (const v1::Dataset& dataset : job.datasets()) {
    const Output described = DescribeDataset(dataset);
    datasets.push_back(described.json);
    remarks += described.text;
  }
  for (const std::string& warning : job.warnings()) remarks += "Warning: " + warning + "\n";
  Output output;
  output.json = {
      {"name", job.name()},
      {"state", StateOf(job)},
      {"generation", job.generation()},
      {"mesh", job.mesh()},
      {"ranks", ranks.json},
      {"latest_step", ValueOrNull(job.has_latest_step(), job.latest_step())},
      // The daemon makes no spare or durable copies.
      {"protected_step", nullptr},
      {"durable_step", nullptr},
      {"operation", ValueOrNull(!job.operation().empty(), job.operation())},
      {"datasets", datasets},
      {"warnings", std::vector(job.warnings().begin(), job.warnings().end())},
  };
  output.text = Format({{"Job:", job.name()},
                        {"State:", StateOf(job)},
                        {"Generation:", absl::StrCat(job.generation())},
                        {"Mesh:", job.mesh()},
                        {"Latest step:", LatestStepOf(job)}});
  if (!ranks.text.empty()) output.text += "\n" + ranks.text;
  if (!remarks.empty()) output.text += "\n" + remarks;
  return output;
}

class CreateJob final : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Add("JOB", *request_.mutable_job(), "The new job's name");
    flags.Add("--mesh MESH", *request_.mutable_mesh(), "Such as tp=4,pp=2").Required();
    flags.Add("--devices DEVICES", *request_.mutable_devices(), "In rank order, as n0:0-3,n1:0-3")
        .Required();
    flags.Add("--spec FILE", spec_file_, "The rules by which tensors are cut");
  }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    if (!spec_file_.empty()) {
      PTC_ASSIGN_OR_RETURN(*request_.mutable_spec(), ReadSpecFile(spec_file_));
    }
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_ASSIGN_OR_RETURN(const v1::Job job, client->CreateJob(request_));
    return DescribeJob(job);
  }

 private:
  v1::CreateJobRequest request_;
  std::string spec_file_;
};

class ListJobs final : public Command {
 public:
  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_ASSIGN_OR_RETURN(const v1::ListJobsReply reply, client->ListJobs());
    Json jobs = Json::array();
    Table table = {{"JOB", "STATE", "GENERATION", "MESH", "RANKS", "LATEST STEP"}};
    for (const v1::Job& job : reply.jobs()) {
      jobs.push_back(DescribeJob(job).json);
      table.push_back({job.name(), StateOf(job), absl::StrCat(job.generation()), job.mesh(),
                       absl::StrCat(job.ranks_size()), LatestStepOf(job)});
    }
    return Output{{{"jobs", jobs}}, jobs.empty() ? "There are no jobs.\n" : Format(table)};
  }
};

class ShowJob final : public Command {
 public:
  void Declare(Flags& flags) override { flags.Add("JOB", job_, "The job to show"); }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_ASSIGN_OR_RETURN(const v1::Job job, client->GetJob(job_));
    return DescribeJob(job);
  }

 private:
  std::string job_;
};

class DeleteJob final : public Command {
 public:
  void Declare(Flags& flags) override { flags.Add("JOB", job_, "The job to delete"); }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    PTC_ASSIGN_OR_RETURN(const auto client, SchedulerClient::Connect(daemon));
    PTC_RETURN_IF_ERROR(client->DeleteJob(job_));
    return Output{{{"deleted", job_}}, "Deleted job " + job_ + ".\n"};
  }

 private:
  std::string job_;
};

}  // namespace

void AddJobCommand(CommandLine& line) {
  line.AddGroup("job", "Create, inspect and delete jobs");
  line.Add("job create", "Create a job on the given devices", std::make_unique<CreateJob>());
  line.Add("job list", "List the jobs", std::make_unique<ListJobs>());
  line.Add("job show", "Show a job's state, placement and datasets", std::make_unique<ShowJob>());
  line.Add("job delete", "Fence a job's workers and free its state", std::make_unique<DeleteJob>());
}

}  // namespace ptc::ctl
