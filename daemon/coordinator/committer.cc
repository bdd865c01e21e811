#include "daemon/coordinator/committer.h"

#include <algorithm>

#include "daemon/base/checksum.h"
#include "daemon/base/fault_point.h"
#include "daemon/record/queries.h"
#include "daemon/record/ranks.h"
#include "daemon/snapshot/part_layout.h"
#include "daemon/snapshot/probes.h"
#include "ptc/layout/devices.h"
#include "ptc/status.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

constexpr size_t kMaxUnequalNames = 256;
constexpr size_t kMaxSpecWarnings = 8;
constexpr int kMaxAwaitedRanks = 4;

size_t PieceCount(const Part& part) {
  size_t count = 0;
  for (const Shard& shard : part.shards) count += shard.pieces.size();
  return count;
}

}  // namespace

absl::StatusOr<v1::ReportReply> Committer::Report(const v1::ReportRequest& request) {
  MutexLock lock(&mutex_);
  const JobView::Record job = view_.record();
  PTC_RETURN_IF_ERROR(CheckCurrent(*job, request.generation()));
  if (request.term() < state_.term) {
    // Terms are revisions, so they fall when the catalog is restored.
    PTC_ASSIGN_OR_RETURN(const bool in_office, node_.catalog.IsInOffice(*job, request.term()));
    if (!in_office) return absl::AbortedError("that coordinator's term is over");
  }
  if (request.term() != state_.term || request.generation() != state_.generation) {
    state_ = {.term = request.term(),
              .generation = request.generation(),
              .ranks = RanksOf(*job)->devices};
  }

  v1::ReportReply reply;
  PTC_ASSIGN_OR_RETURN(const bool collected, Collect(request));
  reply.set_need_layouts(!collected);
  auto& steps = state_.steps;
  std::erase_if(steps, [&](const auto& step) {
    return !MayCommit(*job, {request.generation(), step.first});
  });
  for (auto it = steps.begin(); it != steps.end();) {
    if (it->second.size() < state_.ranks.size()) {
      ++it;
      continue;
    }
    PTC_RETURN_IF_ERROR(Commit(it->first, it->second));
    // Ranks report in order, so an earlier step that is incomplete stays so.
    it = steps.erase(steps.begin(), std::next(it));
    absl::erase_if(state_.layouts, [](const auto& entry) { return entry.second.expired(); });
  }
  if (request.has_overdue_step() && steps.contains(request.overdue_step())) {
    const Seals& seals = steps[request.overdue_step()];
    reply.set_awaited_count(std::ssize(state_.ranks) - std::ssize(seals));
    for (int rank = 0; rank < state_.ranks.size(); ++rank) {
      if (reply.awaited_ranks_size() == kMaxAwaitedRanks) break;
      if (!seals.contains(rank)) reply.add_awaited_ranks(rank);
    }
  }
  return reply;
}

absl::StatusOr<bool> Committer::Collect(const v1::ReportRequest& request) {
  std::vector<Layout> layouts;
  for (const v1::ReportRequest::Seal& seal : request.seals()) {
    std::weak_ptr<const Part>& known = state_.layouts[seal.layout_hash()];
    Layout layout = known.lock();
    if (layout == nullptr) {
      if (!seal.has_layout()) return false;
      PTC_ASSIGN_OR_RETURN(Part part, ParsePart(seal.layout()));
      known = layout = std::make_shared<Part>(std::move(part));
    }
    if (seal.rank() < 0 || seal.rank() >= state_.ranks.size() ||
        seal.digests_size() != PieceCount(*layout)) {
      return absl::InvalidArgumentError("a seal does not match its layout or the mesh");
    }
    layouts.push_back(std::move(layout));
  }
  for (int i = 0; i < request.seals_size(); ++i) {
    const v1::ReportRequest::Seal& seal = request.seals(i);
    state_.steps[seal.step()][seal.rank()] = {layouts[i],
                                              {seal.digests().begin(), seal.digests().end()}};
  }
  return true;
}

absl::Status Committer::Assemble(const Seals& seals) {
  Assembly assembly;
  std::vector<const Part*> parts;
  for (const auto& [rank, seal] : seals) {
    assembly.layouts.push_back(seal.layout);
    parts.push_back(seal.layout.get());
  }
  if (assembly.layouts == state_.assembly.layouts) return absl::OkStatus();

  const JobView::Record job = view_.record();
  PTC_RETURN_IF_ERROR(CheckCurrent(*job, state_.generation));
  PTC_ASSIGN_OR_RETURN(const Spec spec, view_.spec(job->spec_hash()));
  PTC_ASSIGN_OR_RETURN(const Mesh mesh, ParseMesh(spec, job->generation().mesh()));
  std::shared_ptr<const Manifest> previous = state_.assembly.built;
  if (const v1::SnapshotRecord* latest = FindSnapshot(*job); latest && previous == nullptr) {
    PTC_ASSIGN_OR_RETURN(previous, view_.manifest(*latest));
  }
  absl::StatusOr<Manifest> manifest = Manifest::Build(spec, mesh, parts, previous.get());
  if (manifest.ok()) {
    assembly.spec_warnings = spec.SnapshotWarnings(manifest->tensors());
    assembly.spec_warnings.resize(std::min(assembly.spec_warnings.size(), kMaxSpecWarnings));
    assembly.manifest = manifest->Serialize();
    assembly.manifest_hash = ContentHash(*assembly.manifest);
    assembly.built = std::make_shared<Manifest>(*std::move(manifest));
    assembly.replicas.emplace(parts);
  } else {
    assembly.manifest = manifest.status();
    assembly.built = previous;
  }
  state_.assembly = std::move(assembly);
  return absl::OkStatus();
}

absl::Status Committer::Commit(int64_t step, const Seals& seals) {
  PTC_RETURN_IF_ERROR(Assemble(seals));
  const Assembly& assembly = state_.assembly;
  const JobView::Record job = view_.record();
  if (!assembly.manifest.ok()) {
    const std::string reason(assembly.manifest.status().message());
    spdlog::warn("job '{}': step {} cannot commit: {}", job->name(), step, reason);
    const auto refuse = [&](JobCatalog::Edit& edit) {
      return edit.RefuseSnapshot({state_.generation, step}, reason);
    };
    return node_.catalog.Update(*job, refuse, state_.term).status();
  }

  v1::SnapshotRecord snapshot;
  snapshot.set_generation(state_.generation);
  snapshot.set_step(step);
  snapshot.set_manifest_hash(assembly.manifest_hash);
  for (const std::string& node : NodesOf(state_.ranks)) snapshot.add_holders(node);
  for (const std::string& text : assembly.spec_warnings) snapshot.add_spec_warnings(text);
  std::vector<absl::Span<const uint64_t>> digests;
  for (const auto& [rank, seal] : seals) digests.emplace_back(seal.digests);
  PTC_ASSIGN_OR_RETURN(
      const std::vector<uint64_t> probed,
      DigestProbes(node_.peers, RefOf(*job, snapshot), state_.ranks, assembly.replicas->probes()));
  std::vector<std::string> unequal = assembly.replicas->Unequal(digests, probed);
  snapshot.set_more_unequal(unequal.size() > kMaxUnequalNames);
  unequal.resize(std::min(unequal.size(), kMaxUnequalNames));
  snapshot.mutable_unequal_replicas()->Assign(unequal.begin(), unequal.end());

  const auto commit = [&](JobCatalog::Edit& edit) -> absl::Status {
    const auto& kept = edit.record().snapshots();
    const bool stored = std::any_of(kept.begin(), kept.end(), [&](const auto& other) {
      return other.manifest_hash() == snapshot.manifest_hash();
    });
    PTC_RETURN_IF_ERROR(edit.CommitSnapshot(snapshot));
    if (stored) return absl::OkStatus();
    return node_.catalog.PutBlob(job->uid(), *assembly.manifest).status();
  };
  FaultPoint("commit.before");
  PTC_RETURN_IF_ERROR(node_.catalog.Update(*job, commit, state_.term).status());
  FaultPoint("commit.after");
  return absl::OkStatus();
}

Committer& Committers::For(const std::shared_ptr<LocalJob>& job) {
  MutexLock lock(&mutex_);
  std::erase_if(committers_, [](const auto& entry) { return entry.first.expired(); });
  return committers_.try_emplace(job, node_, job->view()).first->second;
}

}  // namespace ptc
