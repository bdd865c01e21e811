#include "daemon/coordinator/job_supervisor.h"

#include "daemon/cluster/membership.h"
#include "daemon/coordinator/protection.h"
#include "daemon/coordinator/recovery.h"
#include "daemon/node/pause_estimate.h"
#include "daemon/node/pin.h"
#include "daemon/record/queries.h"
#include "daemon/record/retention.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

// How long a dead node gets to return, as after an upgrade, before the job does without it.
constexpr absl::Duration kGrace = absl::Seconds(5);

// Runs one task at a time in the background, and pauses ever longer while they fail.
class RetryingTask {
 public:
  explicit RetryingTask(const char* what) : what_(what) {}

  bool Idle(const std::string& job) {
    if (thread_.joinable()) {
      if (thread_.running()) return false;
      thread_.Join();
      if (status_.ok() || absl::IsAborted(status_) || absl::IsCancelled(status_)) {
        failures_ = 0;
      } else {
        if (failures_ == 0) spdlog::warn("job '{}': {}: {}", job, what_, status_.ToString());
        next_ = Now() + absl::Milliseconds(100 << std::min(failures_++, 6));
      }
    }
    return Now() >= next_;
  }
  bool running() const { return thread_.joinable(); }
  void Start(std::function<absl::Status()> task) {
    thread_ = Thread([this, task = std::move(task)] { status_ = task(); });
  }

 private:
  const char* what_;
  int failures_ = 0;
  Instant next_;
  absl::Status status_;
  Thread thread_;
};

// Runs one job's reports, recovery and copying. While a task runs, only it may touch its fields.
class SupervisedJob {
 public:
  SupervisedJob(const Node& node, std::shared_ptr<LocalJob> job, const Notification& closing)
      : node_(node), job_(std::move(job)), closing_(closing) {}

  void Attend() {
    const JobView::Record record = job_->view().record();
    const std::shared_ptr<const LiveNodes> live_nodes = node_.membership.live_nodes();
    if (reporting_.Idle(record->name())) Report(*record, *live_nodes);
    if (reading_.Idle(record->name())) ReadManifest(*record);

    const std::vector<std::string> home = HomeNodes(*record);
    const auto live =
        std::ranges::count_if(home, [&](auto& name) { return live_nodes->contains(name); });
    const bool all_alive = live == std::ssize(home);
    if (all_alive) all_alive_at_ = Now();
    if (std::ranges::count(home, node_.name) == 0 || IsMoving(*record)) return;
    const bool node_lost = Now() > all_alive_at_ + kGrace;

    if (recovering_.Idle(record->name()) && !record->has_rescale() && !HasEnded(*record)) {
      Recover(*record, all_alive, node_lost);
    }
    if (copying_.Idle(record->name()) && (all_alive || node_lost) &&
        live >= WantedCopies(*record)) {
      Copy(record, live_nodes);
    }
  }

  bool Busy() {
    for (RetryingTask* task : {&reporting_, &reading_, &recovering_, &copying_}) {
      task->Idle(job_->view().record()->name());
      if (task->running()) return true;
    }
    return false;
  }

 private:
  // This node's term as the job's coordinator, or 0 if another home node is that.
  absl::StatusOr<int64_t> BecomeCoordinator() const {
    const JobView::Record record = job_->view().record();
    const auto elect = [&] {
      return node_.catalog.Elect(*record, node_.name, node_.membership.lease());
    };
    PTC_ASSIGN_OR_RETURN(JobCatalog::Coordinator coordinator, elect());
    if (std::ranges::count(HomeNodes(*record), coordinator.node) == 0) {
      PTC_RETURN_IF_ERROR(node_.catalog.Depose(*record, coordinator.term));
      PTC_ASSIGN_OR_RETURN(coordinator, elect());
      if (std::ranges::count(HomeNodes(*record), coordinator.node) == 0) {
        return absl::AbortedError("another node is rescaling the job");
      }
    }
    return coordinator.node == node_.name ? coordinator.term : 0;
  }

  void Report(const v1::JobRecord& record, const LiveNodes& live_nodes) {
    std::ranges::move(job_->store().TakeDamaged(), std::inserter(damaged_, damaged_.end()));
    if (auto first = job_->gate().TakeFirstStep()) first_step_ = first;
    const bool stale_pins = std::ranges::any_of(record.pins(), [&](const v1::PinRecord& pin) {
      return pin.node() == node_.name ? !job_->PinHeld(pin.id()) : !live_nodes.contains(pin.node());
    });
    if (damaged_.empty() && !first_step_ && !stale_pins) return;
    reporting_.Start([this] {
      PTC_RETURN_IF_ERROR(DropStalePins(node_, *job_));
      if (!damaged_.empty()) PTC_RETURN_IF_ERROR(ReportDamage(node_, *job_, damaged_));
      damaged_.clear();
      if (first_step_) PTC_RETURN_IF_ERROR(RecordFirstStep(node_.catalog, *job_, *first_step_));
      first_step_.reset();
      return absl::OkStatus();
    });
  }

  // Saves are laid out by the latest manifest, and must not wait for the catalog to give it.
  void ReadManifest(const v1::JobRecord& record) {
    const v1::SnapshotRecord* latest = FindSnapshot(record);
    if (latest == nullptr || job_->gate().KnownRanks() == 0) return;
    if (job_->view().cached_manifest(*latest) != nullptr) return;
    reading_.Start([this, snapshot = *latest] {
      absl::Status status = job_->view().manifest(snapshot).status();
      const JobView::Record after = job_->view().record();
      // A manifest is deleted with its last snapshot, which a newer one may have replaced.
      const bool replaced = FindSnapshot(*after, snapshot.step()) == nullptr;
      return replaced ? absl::OkStatus() : status;
    });
  }

  void Recover(const v1::JobRecord& record, bool all_alive, bool node_lost) {
    const int64_t generation = record.generation().number();
    const bool shrink = node_lost && record.generation().data_size() > 0 &&
                        record.policy().on_node_loss() == v1::JobPolicy::SHRINK;
    // A worker that has attached again is told what is wrong; launchers wait for the node.
    const bool restart =
        AwaitsRestart(record) && (all_alive || record.generation().launch().crash_status() == 0 ||
                                  record.generation().rollback().due());
    if (!restart && (!shrink || Now() < next_shrink_)) return;
    recovering_.Start([this, generation, restart, all_alive]() -> absl::Status {
      PTC_ASSIGN_OR_RETURN(const int64_t term, BecomeCoordinator());
      if (term == 0) return absl::OkStatus();
      if (!restart) {
        PTC_RETURN_IF_ERROR(ShrinkJob(node_, *job_, term));
        next_shrink_ = Now() + kGrace;
        return absl::OkStatus();
      }
      if (std::exchange(recovered_generation_, generation) != generation) fallbacks_ = 0;
      constexpr int kMaxFallbacks = 3;
      PTC_ASSIGN_OR_RETURN(const bool fell_back,
                           RestartJob(node_, *job_, term, all_alive && fallbacks_ < kMaxFallbacks));
      if (fell_back) ++fallbacks_;
      return absl::OkStatus();
    });
  }

  void Copy(const JobView::Record& record, const std::shared_ptr<const LiveNodes>& live_nodes) {
    // A node that has died or joined again may have lost what it held.
    const auto changed = [&](const std::string& name) {
      const auto then = counted_nodes_->find(name);
      const auto now = live_nodes->find(name);
      if (then == counted_nodes_->end() || now == live_nodes->end()) {
        return (then == counted_nodes_->end()) != (now == live_nodes->end());
      }
      return then->second != now->second;
    };
    const bool recount = counted_nodes_ != live_nodes && !record->snapshots().empty() &&
                         std::ranges::any_of(NeededNodes(*record), changed);
    if (!recount) counted_nodes_ = live_nodes;
    if (!recount && (!NeedsCopying(*record) || Situation(*record) == settled_)) return;

    copying_.Start([this, record, live_nodes, recount]() -> absl::Status {
      PTC_ASSIGN_OR_RETURN(const int64_t term, BecomeCoordinator());
      if (term == 0) {
        // It asks again each time, since the coordinator may have resigned.
        counted_nodes_ = live_nodes;
        closing_.Wait(absl::Milliseconds(500));
        return absl::OkStatus();
      }
      const CallContext call_context{Instant::InfiniteFuture(), [this] {
                                       return closing_.HasBeenNotified() || job_->view().deleted();
                                     }};
      // What was saved a moment ago has only just been digested.
      const bool old = FindSnapshot(*record)->generation() != record->generation().number();
      PTC_RETURN_IF_ERROR(Protect(node_, job_, term, recount || old, call_context));
      counted_nodes_ = live_nodes;
      // The same latest snapshot is not tried again, unless something happens to it.
      const JobView::Record after = job_->view().record();
      const bool same = after->generation().number() == record->generation().number() &&
                        IdOf(*FindSnapshot(*after)) == IdOf(*FindSnapshot(*record));
      settled_ = same ? Situation(*after) : "";
      return absl::OkStatus();
    });
  }

  // While this stays the same, copying once more would achieve nothing.
  static std::string Situation(const v1::JobRecord& job) {
    std::string situation = absl::StrCat(job.generation().number());
    for (const v1::SnapshotRecord& kept : job.snapshots()) {
      absl::StrAppend(&situation, " ", kept.generation(), "/", kept.step(), "/", kept.copies());
    }
    return situation;
  }

  const Node& node_;
  const std::shared_ptr<LocalJob> job_;
  const Notification& closing_;
  Instant all_alive_at_ = Now();

  std::set<SnapshotId> damaged_;
  std::optional<StopGate::FirstStep> first_step_;
  RetryingTask reporting_{"cannot report to the catalog"};
  RetryingTask reading_{"cannot read the latest manifest"};

  Instant next_shrink_;
  int64_t recovered_generation_ = 0;
  int fallbacks_ = 0;
  RetryingTask recovering_{"cannot go on"};

  std::shared_ptr<const LiveNodes> counted_nodes_ = std::make_shared<LiveNodes>();
  std::string settled_;
  RetryingTask copying_{"cannot make spare copies"};
};

}  // namespace

JobSupervisor::~JobSupervisor() {
  closing_.Notify();
  thread_.Join();
}

void JobSupervisor::Run() {
  // By job uid.
  std::map<std::string, SupervisedJob> supervised;
  for (int64_t seen = 0; !closing_.HasBeenNotified();) {
    seen = jobs_.AwaitChange(seen, absl::Milliseconds(supervised.empty() ? 200 : 50));
    std::set<std::string> uids;
    for (const std::shared_ptr<LocalJob>& job : jobs_.All()) {
      const std::string& uid = *uids.insert(job->view().record()->uid()).first;
      supervised.try_emplace(uid, jobs_.node(), job, closing_).first->second.Attend();
    }
    for (auto it = supervised.begin(); it != supervised.end();) {
      it = uids.contains(it->first) || it->second.Busy() ? std::next(it) : supervised.erase(it);
    }
  }
}

}  // namespace ptc
