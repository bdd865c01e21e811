#include "daemon/snapshot/source_check.h"

#include <algorithm>
#include <utility>

#include "daemon/base/fan_out.h"
#include "ptc/status.h"

namespace ptc {

SourceCheck::SourceCheck(const InventoryClient& inventories, const v1::SnapshotRef& snapshot,
                         absl::Span<const Fetch::Item> items)
    : inventories_(inventories) {
  *question_.mutable_snapshot() = snapshot;
  std::map<std::string, Source> by_node;
  for (const Fetch::Item& item : items) {
    if (!item.relayed) by_node[item.source].read[item.box.key].push_back(item.box.box);
  }
  for (auto& [name, source] : by_node) sources_.push_back({name, std::move(source.read)});
  FanOut(sources_.size(), [&](size_t i) {
    sources_[i].before = inventories_.Ask(sources_[i].node, TotalsOnly(question_));
  });
}

absl::Status SourceCheck::Check(const Source& source, Proceed proceed) const {
  PTC_RETURN_IF_ERROR(source.before.status());
  v1::InventoryRequest question = question_;
  question.set_verify(true);
  for (const auto& [key, boxes] : source.read) question.add_keys(key);
  PTC_ASSIGN_OR_RETURN(const v1::InventoryReply after,
                       inventories_.Ask(source.node, std::move(question), proceed));
  if (after.held_bytes() > 0 && after.corruptions() != source.before->corruptions()) {
    return absl::DataLossError("node '" + source.node + "' has found corrupt bytes");
  }
  // What it has dropped since, it has not checked. Nor does its count survive a restart.
  std::map<std::string, std::vector<Box>> unchecked = source.read;
  for (const v1::KeyedBox& keyed : after.boxes()) {
    PTC_ASSIGN_OR_RETURN(const Box held, FromProto(keyed.bounds()));
    std::vector<Box>& gaps = unchecked[keyed.key()];
    if (!gaps.empty() && gaps.front().size() == held.size()) Cover(gaps, held);
  }
  if (std::ranges::all_of(unchecked, [](const auto& entry) { return entry.second.empty(); })) {
    return absl::OkStatus();
  }
  return absl::NotFoundError("node '" + source.node + "' no longer has what was read from it");
}

SourceCheck::Faults SourceCheck::Finish(Proceed proceed, Faults faults) const {
  std::vector<absl::Status> results(sources_.size());
  FanOut(sources_.size(), [&](size_t i) {
    if (!faults.contains(sources_[i].node)) results[i] = Check(sources_[i], proceed);
  });
  for (size_t i = 0; i < sources_.size(); ++i) {
    if (!results[i].ok()) faults[sources_[i].node] = results[i];
  }
  return faults;
}

absl::StatusOr<StoredPart> FetchChecked(const Fetch& fetch, const InventoryClient& inventories,
                                        Transport& transport, Arena& arena, std::string& blamed) {
  const SourceCheck check(inventories, fetch.snapshot, fetch.items);
  absl::StatusOr<StoredPart> part = RunFetch(fetch, transport, arena);
  if (!part.ok()) {
    blamed = FailedSource(part.status()).value_or("");
    return part;
  }
  const SourceCheck::Faults faults = check.Finish(fetch.proceed);
  if (faults.empty()) return part;
  PTC_RETURN_IF_ERROR(fetch.proceed());
  for (const auto& [source, fault] : faults) {
    if (absl::IsDataLoss(fault)) continue;
    blamed = source;
    return fault;
  }
  return faults.begin()->second;
}

}  // namespace ptc
