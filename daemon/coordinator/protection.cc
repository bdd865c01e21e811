#include "daemon/coordinator/protection.h"

#include "absl/strings/str_format.h"
#include "daemon/base/fault_point.h"
#include "daemon/cluster/membership.h"
#include "daemon/coordinator/transfer_attempt.h"
#include "daemon/node/pin.h"
#include "daemon/record/queries.h"
#include "daemon/record/retention.h"
#include "daemon/snapshot/inventory.h"
#include "ptc/byte_size.h"
#include "ptc/plan/copy_plan.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

absl::Status Overtaken() { return absl::AbortedError("the copying is no longer wanted"); }

// A node that has found corrupt bytes of the snapshot; empty if there is none.
std::string CorruptNode(const Inventory& inventory) {
  std::string node;
  for (const auto& [holder, totals] : inventory.totals) {
    if (totals.corruptions() > 0) node = holder;
  }
  return node;
}

absl::Status MarkIfLost(const Node& node, LocalJob& job, const v1::SnapshotRecord& snapshot) {
  PTC_ASSIGN_OR_RETURN(const auto manifest, job.view().manifest(snapshot));
  v1::InventoryRequest question;
  *question.mutable_snapshot() = RefOf(*job.view().record(), snapshot);
  const Inventory inventory = TakeInventory(
      node, {snapshot.holders().begin(), snapshot.holders().end()}, question, *manifest);
  absl::Status whole =
      inventory.Judge(node.membership, CheckCovered(*manifest, inventory.holdings));
  if (!absl::IsDataLoss(whole)) return whole;
  return job.Update([&](JobCatalog::Edit& edit) {
    edit.MarkLost(snapshot, CorruptNode(inventory));
    return absl::OkStatus();
  });
}

// The copying of one pinned snapshot.
class Copying {
 public:
  Copying(const Node& node, LocalJob& job, const Pin& pin, int64_t term)
      : node_(node), job_(job), record_(job.view().record()), pin_(pin), term_(term) {}

  // Fails with DataLoss if the live nodes do not cover it.
  absl::Status Run(bool verify, const CallContext& call_context) {
    const auto proceed = [&] {
      return HasPin(*job_.view().record(), pin_.id()) ? call_context.Check("copies") : Overtaken();
    };
    PTC_ASSIGN_OR_RETURN(const auto manifest, job_.view().manifest(pin_.snapshot()));
    PTC_RETURN_IF_ERROR(Survey(*manifest, verify, proceed));
    if (pin_.snapshot().copies() > 1) PTC_RETURN_IF_ERROR(Recount(*manifest));
    int copies = WantedCopies(*record_);
    if (sites_.size() < copies) return absl::UnavailableError("too few of its nodes answer");
    PTC_ASSIGN_OR_RETURN(CopyPlan plan, PlanCopies(*manifest, inventory_.holdings, sites_, copies));
    const std::string shortage = copies > 1 ? FindShortage(plan, *manifest) : "";
    if (!shortage.empty()) {
      copies = 1;
      PTC_ASSIGN_OR_RETURN(plan, PlanCopies(*manifest, inventory_.holdings, sites_, copies));
    }

    FaultPoint("copy.begin");
    v1::PrefetchRequest purpose;
    *purpose.mutable_snapshot() = RefOf(*record_, pin_.snapshot());
    purpose.set_pin(pin_.id());
    PTC_RETURN_IF_ERROR(
        TransferAttempt(node_, purpose, *manifest, plan.nodes, plan.transfers).Run(proceed));
    FaultPoint("copy.record");
    const auto commit = [&](JobCatalog::Edit& edit) {
      return edit.CommitCopies(pin_.id(), Holders(), copies, shortage);
    };
    return job_.Update(commit, term_);
  }

 private:
  absl::Status Survey(const Manifest& manifest, bool verify, Proceed proceed) {
    const std::vector<std::string> home = HomeNodes(*record_);
    std::set<std::string> asked(home.begin(), home.end());
    asked.insert(pin_.snapshot().holders().begin(), pin_.snapshot().holders().end());
    v1::InventoryRequest question;
    *question.mutable_snapshot() = RefOf(*record_, pin_.snapshot());
    question.set_pin(pin_.id());
    question.set_verify(verify);
    question.set_checked_only(true);
    inventory_ = TakeInventory(node_, {asked.begin(), asked.end()}, question, manifest, proceed);
    PTC_RETURN_IF_ERROR(proceed());

    if (const absl::Status lost = CheckCovered(manifest, inventory_.holdings); !lost.ok()) {
      absl::Status verdict = inventory_.Judge(node_.membership, lost);
      // Or it would pass for as safe as an older one that is whole. A holder may yet return.
      if (!absl::IsDataLoss(verdict)) return verdict;
      PTC_RETURN_IF_ERROR(
          Update([&](JobEdit& edit) { edit.MarkLost(pin_.snapshot(), CorruptNode(inventory_)); }));
      return verdict;
    }
    PTC_ASSIGN_OR_RETURN(const std::vector<v1::Node> nodes, node_.membership.Nodes());
    std::map<std::string, const v1::Node*> live;
    for (const v1::Node& node : nodes) {
      if (node.alive()) live[node.name()] = &node;
    }
    for (const std::string& name : home) {
      if (!live.contains(name)) continue;
      if (inventory_.silent.contains(name)) return absl::UnavailableError(inventory_.silent[name]);
      const v1::InventoryReply& totals = inventory_.totals[name];
      sites_.push_back({name, live[name]->rack(), totals.room_bytes() / 2 - totals.held_bytes()});
    }
    return absl::OkStatus();
  }

  // Why the copies would keep a node from saving; empty if they would not.
  std::string FindShortage(const CopyPlan& plan, const Manifest& manifest) {
    Inventory older;
    if (const v1::SnapshotRecord& first = record_->snapshots(0);
        record_->snapshots_size() > 1 && IdOf(first) != IdOf(pin_.snapshot())) {
      v1::InventoryRequest question;
      *question.mutable_snapshot() = RefOf(*record_, first);
      question.set_pin(pin_.id());
      older = TakeInventory(node_, Holders(), TotalsOnly(question), manifest);
    }
    for (size_t i = 0; i < sites_.size(); ++i) {
      const std::string& name = sites_[i].node;
      const v1::InventoryReply& totals = inventory_.totals[name];
      const int64_t size_bytes = totals.held_bytes() + plan.nodes[i].receive_bytes;
      // Beside it lies the one before, then two saves, and then the next with its copies.
      const int64_t needed_bytes = size_bytes + std::max({older.totals[name].held_bytes(),
                                                          2 * totals.saved_bytes(), size_bytes});
      if (needed_bytes <= totals.room_bytes()) continue;
      return absl::StrFormat("node '%s' would need %s of memory, and has %s for the job", name,
                             FormatBytes(needed_bytes), FormatBytes(totals.room_bytes()));
    }
    return "";
  }

  std::vector<std::string> Holders() const {
    std::vector<std::string> holders(sites_.size());
    std::ranges::transform(sites_, holders.begin(), &CopySite::node);
    return holders;
  }

  absl::Status Update(absl::FunctionRef<void(JobEdit&)> change) {
    const auto while_pinned = [&](JobCatalog::Edit& edit) {
      if (!HasPin(edit.record(), pin_.id())) return Overtaken();
      change(edit);
      return absl::OkStatus();
    };
    return job_.Update(while_pinned, term_);
  }

  // A holder may have returned without its memory.
  absl::Status Recount(const Manifest& manifest) {
    const int claimed = pin_.snapshot().copies();
    std::vector<CopySite> holders;
    holders.reserve(inventory_.holdings.size());
    for (const Holdings& held : inventory_.holdings) holders.push_back({held.node});
    if (holders.size() < claimed) return MarkUnprotected();
    PTC_ASSIGN_OR_RETURN(const CopyPlan lacking,
                         PlanCopies(manifest, inventory_.holdings, holders, claimed));
    return lacking.transfers.empty() ? absl::OkStatus() : MarkUnprotected();
  }

  absl::Status MarkUnprotected() {
    return Update([&](JobEdit& edit) { edit.MarkUnprotected(IdOf(pin_.snapshot())); });
  }

  const Node& node_;
  LocalJob& job_;
  const JobView::Record record_;
  const Pin& pin_;
  const int64_t term_;
  Inventory inventory_;
  std::vector<CopySite> sites_;
};

}  // namespace

absl::Status Protect(const Node& node, const std::shared_ptr<LocalJob>& job, int64_t term,
                     bool verify, const CallContext& call_context) {
  const JobView::Record record = job->view().record();
  for (int index = record->snapshots_size() - 1; index >= 0; --index) {
    const v1::SnapshotRecord& snapshot = record->snapshots(index);
    if (!IsCopyable(snapshot)) continue;
    // By the time it is pinned, the latest may be a later one.
    const bool latest = index == record->snapshots_size() - 1;
    PTC_ASSIGN_OR_RETURN(const std::unique_ptr<Pin> pin,
                         Pin::Take(node, job, latest ? std::nullopt : std::optional(IdOf(snapshot)),
                                   v1::PinRecord::COPYING));
    if (!IsCopyable(pin->snapshot())) return Overtaken();
    absl::Status status = Copying(node, *job, *pin, term).Run(verify, call_context);
    if (!absl::IsDataLoss(status)) return status;
    spdlog::warn("job '{}': step {} has {}", record->name(), pin->snapshot().step(),
                 std::string(status.message()));
  }
  return absl::OkStatus();
}

absl::Status ReportDamage(const Node& node, LocalJob& job, const std::set<SnapshotId>& damaged) {
  spdlog::error("job '{}': discarded corrupt bytes in this node's memory",
                job.view().record()->name());
  // No repair follows for these, so nothing else would find out whether they are still whole.
  std::vector<v1::SnapshotRecord> without_spares;
  PTC_RETURN_IF_ERROR(job.Update([&](JobCatalog::Edit& edit) {
    without_spares = edit.NoteDamage(damaged);
    return absl::OkStatus();
  }));
  for (const v1::SnapshotRecord& snapshot : without_spares) {
    PTC_RETURN_IF_ERROR(MarkIfLost(node, job, snapshot));
  }
  return absl::OkStatus();
}

}  // namespace ptc
