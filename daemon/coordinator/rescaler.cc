#include "daemon/coordinator/rescaler.h"

#include <map>

#include "daemon/cluster/membership.h"
#include "daemon/coordinator/rescale.h"

namespace ptc {

Rescaler::~Rescaler() {
  closing_.Notify();
  thread_.Join();
}

void Rescaler::Run() {
  struct Watched {
    Thread driver;
    Instant next_election;
    bool open = false;
  };
  const Node& node = jobs_.node();
  // By operation id.
  std::map<std::string, Watched> watched;
  for (int64_t seen = 0; !closing_.HasBeenNotified();) {
    seen = jobs_.AwaitChange(seen, absl::Milliseconds(200));
    for (auto& [id, rescale] : watched) {
      rescale.open = false;
      if (!rescale.driver.running()) rescale.driver.Join();
    }
    for (const std::shared_ptr<LocalJob>& job : jobs_.All()) {
      const JobView::Record record = job->view().record();
      if (!record->has_rescale()) continue;
      Watched& rescale = watched[record->rescale().operation().id()];
      rescale.open = true;
      if (rescale.driver.joinable() || Now() < rescale.next_election) continue;
      rescale.next_election = Now() + absl::Seconds(1);
      const auto coordinator = node.catalog.Elect(*record, node.name, node.membership.lease());
      if (!coordinator.ok() || coordinator->node != node.name) continue;
      rescale.driver = Thread([this, job, record, term = coordinator->term] {
        Rescale(jobs_, job, *record, term, closing_).Run();
      });
    }
    std::erase_if(watched, [](const auto& entry) {
      return !entry.second.open && !entry.second.driver.joinable();
    });
  }
}

}  // namespace ptc
