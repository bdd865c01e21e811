#include "daemon/job/loader.h"

#include <algorithm>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "daemon/job/inventory.h"
#include "daemon/job/part_layout.h"
#include "daemon/job/transitions.h"
#include "daemon/transport/fetch.h"
#include "ptc/status.h"

namespace ptc {
namespace {

// Fills `list.copies` from `list.parts`, and returns the regions that they lack, without overlaps.
absl::StatusOr<std::vector<Region>> ListCopies(const Loader::Request& request, CopyList& list) {
  const auto own_end = std::partition(
      list.parts.begin(), list.parts.end(),
      [&](const StoredPart& part) { return request.rank && part.rank == request.rank; });
  const absl::Span<const StoredPart> all(list.parts);
  const absl::Span<const StoredPart> own = all.first(own_end - list.parts.begin());
  const auto& names = request.snapshot.unequal_replicas();
  const absl::flat_hash_set<std::string> unequal(names.begin(), names.end());

  std::map<int, std::vector<Box>> gaps;
  list.copies.clear();
  for (const Shard& shard : request.shards) {
    std::vector<Located::Source>& copies = list.copies.emplace_back();
    for (const Piece& piece : shard.pieces) {
      const Tensor& tensor = request.manifest.tensors()[piece.region.tensor];
      const bool suspect = request.snapshot.more_unequal() || unequal.contains(tensor.name);
      Located located = Locate(suspect ? own : all, tensor.Key(), ViewOf(shard, piece),
                               ElementBytes(tensor.dtype));
      if (suspect && !located.missing.empty()) {
        return absl::FailedPreconditionError(absl::StrFormat("cannot load '%s': %s", tensor.name,
                                                             DescribeUnequal(request.snapshot)));
      }
      std::ranges::move(located.copies, std::back_inserter(copies));
      for (const Box& box : located.missing) {
        std::vector<Box>& known = gaps[piece.region.tensor];
        std::ranges::move(Subtract(box, known), std::back_inserter(known));
      }
    }
  }
  std::vector<Region> missing;
  for (auto& [tensor, boxes] : gaps) {
    for (Box& box : boxes) missing.push_back({tensor, std::move(box)});
  }
  return missing;
}

// Gives each missing region to the holders that have it, the least busy one first.
absl::StatusOr<std::vector<Fetch::Item>> ChooseSources(const Loader::Request& request,
                                                       absl::Span<const Region> missing,
                                                       absl::Span<const Holdings> holdings) {
  absl::flat_hash_map<int, std::vector<std::pair<int, const Box*>>> offers;
  for (int holder = 0; holder < holdings.size(); ++holder) {
    for (const Region& region : holdings[holder].regions) {
      offers[region.tensor].emplace_back(holder, &region.box);
    }
  }
  std::vector<int64_t> send_bytes(holdings.size());
  std::vector<Fetch::Item> items;
  for (const Region& region : missing) {
    auto& candidates = offers[region.tensor];
    std::ranges::sort(candidates, {}, [&](auto offer) { return send_bytes[offer.first]; });
    std::vector<Box> gaps = {region.box};
    for (const auto& [holder, offered] : candidates) {
      for (const Box& found : Cover(gaps, *offered)) {
        items.push_back({holdings[holder].node, BoxOf(request.manifest, {region.tensor, found})});
        send_bytes[holder] += items.back().box.SizeBytes();
      }
    }
    if (!gaps.empty()) {
      return absl::DataLossError(
          absl::StrFormat("%s of '%s' at step %d is on no live node", ToString(gaps.front()),
                          request.manifest.tensors()[region.tensor].name, request.snapshot.step()));
    }
  }
  return items;
}

}  // namespace

absl::StatusOr<CopyList> Loader::Load(const Request& request, const Patience& patience) {
  const SnapshotId snapshot{request.snapshot.generation(), request.snapshot.step()};
  CopyList list{.parts = store_.Parts(snapshot)};
  PTC_ASSIGN_OR_RETURN(std::vector<Region> missing, ListCopies(request, list));
  if (missing.empty()) return list;

  {
    absl::MutexLock lock(&mutex_);
    const auto idle = [this] { return !fetching_; };
    while (!mutex_.AwaitWithTimeout(absl::Condition(&idle), absl::Milliseconds(100))) {
      PTC_RETURN_IF_ERROR(patience.Check("another load on this node"));
    }
    fetching_ = true;
  }
  const absl::Cleanup done = [this] {
    absl::MutexLock lock(&mutex_);
    fetching_ = false;
  };
  if (auto parts = store_.Parts(snapshot); parts.size() > list.parts.size()) {
    list.parts = std::move(parts);
    PTC_ASSIGN_OR_RETURN(missing, ListCopies(request, list));
    if (missing.empty()) return list;
  }
  PTC_ASSIGN_OR_RETURN(StoredPart part,
                       FetchMissing(request, missing, patience, list.fetched_bytes));
  list.parts.push_back(std::move(part));
  PTC_ASSIGN_OR_RETURN(missing, ListCopies(request, list));
  if (!missing.empty()) return absl::InternalError("a fetch left gaps");
  return list;
}

absl::StatusOr<StoredPart> Loader::FetchMissing(const Request& request,
                                                absl::Span<const Region> missing,
                                                const Patience& patience, int64_t& fetched_bytes) {
  v1::InventoryRequest question;
  *question.mutable_snapshot() = RefOf(request.job, request.snapshot);
  for (const Region& region : missing) {
    question.add_keys(request.manifest.tensors()[region.tensor].Key());
  }
  std::vector<std::string> holders;
  std::ranges::remove_copy(request.snapshot.holders(), std::back_inserter(holders), node_.name);
  const Inventory inventory = TakeInventory(node_, holders, question, request.manifest);
  auto items = ChooseSources(request, missing, inventory.holdings);
  if (!items.ok()) return inventory.Explain(items.status());
  for (const Fetch::Item& item : *items) fetched_bytes += item.box.SizeBytes();
  return RunFetch({.snapshot = question.snapshot(),
                   .items = *std::move(items),
                   .proceed = [&] { return patience.Check("shards from other nodes"); }},
                  node_.transport, node_.arena, store_);
}

}  // namespace ptc
