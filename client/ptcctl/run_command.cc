#include <limits>

#include "client/ptcctl/commands.h"
#include "client/ptcctl/launcher.h"
#include "client/ptcctl/request_check.h"
#include "ptc/status.h"

namespace ptc::ctl {
namespace {

class RunJob final : public Command {
 public:
  void Declare(Flags& flags) override {
    flags.Add("JOB", options_.job, "The job to follow");
    flags.Add("--max-restarts N", max_restarts_,
              "Crashes in a row, with no new snapshot between them, to recover from; 3 by default");
    flags.AddRest(options_.command);
  }

  absl::StatusOr<Output> Run(const DaemonAddress& daemon) override {
    constexpr std::string_view kUnix = "unix:";
    if (!daemon.endpoint.starts_with(kUnix)) {
      return absl::InvalidArgumentError("workers need their own node's ptcd, as unix:PATH, not " +
                                        daemon.endpoint);
    }
    PTC_RETURN_IF_ERROR(CheckUtf8(options_.job));
    options_.socket_path = daemon.endpoint.substr(kUnix.size());
    options_.max_restarts =
        static_cast<int>(std::min<uint64_t>(max_restarts_, std::numeric_limits<int>::max()));
    PTC_ASSIGN_OR_RETURN(const LaunchResult result, Launch(options_));
    if (result.exit_status != 0) PrintNote("job " + options_.job + ": " + result.reason);
    return Output{.json = {{"job", options_.job},
                           {"exit_status", result.exit_status},
                           {"reason", ValueOrNull(!result.reason.empty(), result.reason)}},
                  .exit_status = result.exit_status};
  }

 private:
  LaunchOptions options_;
  uint64_t max_restarts_ = 3;
};

}  // namespace

void AddRunCommand(CommandLine& line) {
  line.Add("run", "Run this node's workers of a job, through rescales and crashes",
           "run gpt -- python train.py --steps 1000", std::make_unique<RunJob>());
}

}  // namespace ptc::ctl
