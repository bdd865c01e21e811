#include "daemon/record/orders.h"

#include "absl/strings/str_format.h"
#include "daemon/record/retention.h"
#include "daemon/record/transitions.h"
#include "proto/address.h"

namespace ptc {
namespace {

namespace pb = v1::worker;

pb::Orders::Launch LaunchOf(int64_t generation, const std::string& devices,
                            const v1::LaunchRecord& shared, const std::string& node) {
  const std::vector<Device> ranks = ParseDevices(devices).value_or(std::vector<Device>());
  const std::vector<std::string> nodes = NodesOf(ranks);
  pb::Orders::Launch launch;
  launch.set_generation(generation);
  launch.set_world_size(static_cast<int>(ranks.size()));
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].node != node) continue;
    launch.add_ranks(rank);
    launch.add_devices(ranks[rank].index);
  }
  launch.set_node_rank(static_cast<int>(std::ranges::find(nodes, node) - nodes.begin()));
  launch.set_node_count(static_cast<int>(nodes.size()));
  if (!nodes.empty()) launch.set_first_node(nodes[0]);
  launch.set_rendezvous(shared.rendezvous());
  return launch;
}

void TakeOffer(v1::JobRecord& job, const std::string& host, const pb::Follow::Offer& offer) {
  v1::LaunchRecord* launch = nullptr;
  if (offer.generation() == job.generation().number()) {
    launch = job.mutable_generation()->mutable_launch();
  } else if (job.has_rescale() && offer.generation() == job.rescale().generation()) {
    launch = job.mutable_rescale()->mutable_launch();
  }
  if (launch == nullptr || !launch->rendezvous().empty()) return;
  launch->set_rendezvous(HostPort{host, offer.port()}.ToString());
}

void TakeCrash(v1::JobRecord& job, const std::string& crash, int status, int max_restarts) {
  v1::LaunchRecord& launch = *job.mutable_generation()->mutable_launch();
  launch.set_crash(crash);
  launch.set_crash_status(status);
  job.set_crashes(job.crashes() + 1);
  // A rescale brings new workers anyway.
  if (job.crashes() <= max_restarts || job.has_rescale()) return;
  if (MayRollBack(job)) {
    job.mutable_generation()->mutable_rollback()->set_due(true);
  } else {
    launch.set_failed(true);
  }
}

void TakeFinish(JobCatalog::Edit& edit, const std::string& node) {
  v1::LaunchRecord& launch = *edit.record.mutable_generation()->mutable_launch();
  if (std::ranges::count(launch.finished_nodes(), node) == 0) launch.add_finished_nodes(node);
  if (launch.finished_nodes_size() < RankNodes(edit.record).size() || IsMoving(edit.record)) return;
  launch.set_finished(true);
  if (edit.record.has_rescale()) {
    FailRescale(edit, absl::FailedPreconditionError("the job has finished"));
  }
}

}  // namespace

pb::Orders OrdersFor(const v1::JobRecord& job, const std::string& node) {
  const v1::GenerationRecord& generation = job.generation();
  const v1::RescaleRecord& rescale = job.rescale();
  pb::Orders orders;
  orders.set_job_uid(job.uid());
  if (HasEnded(job)) {
    if (job.has_rescale()) return orders;
    orders.mutable_end()->set_status(generation.launch().crash_status());
    orders.mutable_end()->set_reason(generation.launch().crash());
    return orders;
  }
  if (!AwaitsRestart(job)) {
    pb::Orders::Launch& current = *orders.mutable_current();
    current = LaunchOf(generation.number(), generation.devices(), generation.launch(), node);
    current.set_after_stop(generation.stopped_for() != 0);
    current.set_restarts(job.crashes());
  }
  if (!rescale.placement().empty()) {
    *orders.mutable_next() =
        LaunchOf(rescale.generation(), rescale.placement(), rescale.launch(), node);
  }
  return orders;
}

void TakeReport(JobCatalog::Edit& edit, const std::string& node, const std::string& host,
                const pb::Follow& report) {
  v1::JobRecord& job = edit.record;
  if (report.has_offer()) TakeOffer(job, host, report.offer());
  for (const pb::Follow::Workers& workers : report.workers()) {
    const bool crashed = !workers.crash().empty();
    const std::string crash = absl::StrFormat("on node '%s', %s", node, workers.crash());
    if (workers.generation() == job.generation().number()) {
      if (AwaitsRestart(job) || HasEnded(job)) continue;
      if (crashed) {
        TakeCrash(job, crash, workers.crash_status(), report.max_restarts());
      } else if (workers.running() == 0) {
        TakeFinish(edit, node);
      }
    } else if (crashed && workers.generation() == job.rescale().generation() &&
               job.rescale().operation().state() == v1::Operation::PREPARING) {
      FailRescale(edit, absl::FailedPreconditionError("the new workers failed to start: " + crash));
    }
  }
}

}  // namespace ptc
