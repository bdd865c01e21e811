#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/base/mutex.h"
#include "daemon/base/thread.h"
#include "daemon/cluster/catalog_check.h"
#include "daemon/node/conditions.h"
#include "daemon/node/job_table.h"

namespace ptc {

// Gathers what this node can observe of its own health and its jobs', and gives the conditions
// that follow. Nothing of this is stored, since it matters most when the catalog takes no writes:
// a node that shows a job asks the job's nodes instead. Thread-safe.
class Monitor {
 public:
  // By job uid.
  using Reports = std::map<std::string, Conditions>;

  Monitor(JobTable& jobs, Catalog& catalog);
  ~Monitor();

  CatalogCheck& catalog_check() { return catalog_check_; }

  // These do no I/O.
  Conditions OfNode() const;
  // All that this node knows of, given that record and those nodes.
  Conditions OfJob(LocalJob& job, const v1::JobRecord& record, const LiveNodes& live_nodes) const;
  Conditions OfJob(LocalJob& job) const;
  // Why this node's saves have not committed, however briefly they have waited; null if unknown.
  std::optional<v1::Condition> WhyUncommitted(LocalJob& job) const;
  // Peer.Conditions.
  v1::ConditionsReply Serve() const;

  // What the other live nodes of these jobs have observed. A node that does not answer within a
  // second, or whose release does not know the call, is left out.
  Reports AskPeers(const std::vector<std::shared_ptr<LocalJob>>& jobs) const;

 private:
  struct Lags {
    Lag protection{absl::Minutes(1)};
    Lag durable{absl::Minutes(5)};
    // When the job was last seen with all the launchers that it needs.
    Instant launched = Now();
  };

  NodeObservations ObserveNode() const;
  std::string WithoutLauncher(LocalJob& job, const v1::JobRecord& record,
                              const LiveNodes& live_nodes) const;
  Conditions Observed(LocalJob& job, const v1::JobRecord& record,
                      const LiveNodes& live_nodes) const;
  void TimeLags(const std::vector<std::shared_ptr<LocalJob>>& jobs);
  void Run();

  JobTable& jobs_;
  CatalogCheck catalog_check_;
  mutable Mutex mutex_;
  // By job uid.
  std::map<std::string, Lags> lags_ ABSL_GUARDED_BY(mutex_);
  Notification closing_;
  Thread thread_;
};

// Follows what a job's other nodes observe, in the background, so that a silent node does not hold
// up a watch. Used by one thread.
class FollowedReports {
 public:
  // Asks once before it returns.
  FollowedReports(const Monitor& monitor, std::shared_ptr<LocalJob> job);

  // Asks again every few seconds, and returns whether new answers have come. Never waits.
  bool Advance();
  const Monitor::Reports& last() const { return last_; }

 private:
  const Monitor& monitor_;
  const std::shared_ptr<LocalJob> job_;
  Monitor::Reports last_;
  Instant next_question_;
  // What `asking_` finds.
  Monitor::Reports next_;
  Thread asking_;
};

}  // namespace ptc
