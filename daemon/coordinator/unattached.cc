#include "daemon/coordinator/unattached.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "daemon/record/queries.h"
#include "daemon/record/retention.h"

namespace ptc {

std::string WarnOfUnattached(JobCatalog& catalog, const v1::JobRecord& job) {
  const v1::GenerationRecord& generation = job.generation();
  const std::vector<std::string> nodes = RankNodes(job);
  if (nodes.empty() || HasEnded(job) || !generation.committed_steps().empty()) return "";
  if (job.started()) {
    // Earlier workers did attach. Only launchers tell that this generation has any.
    if (generation.launch().rendezvous().empty() || AwaitsRestart(job)) return "";
    const auto attached = [&](const std::string& node) {
      return catalog.HasAttached(job, node).value_or(true);
    };
    if (std::ranges::any_of(nodes, attached)) return "";
  }
  return absl::StrFormat(
      "the workers of generation %d never attached to the job, so any progress that they have made "
      "is not kept, unless the script writes its own checkpoints; to keep it, have the script use "
      "`ptc.torch.Training`, a framework's adapter or `ptc.attach`",
      generation.number());
}

}  // namespace ptc
