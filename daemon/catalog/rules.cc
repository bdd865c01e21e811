#include "daemon/catalog/rules.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace ptc {
namespace {

// Far enough to mean never, and near enough to count in nanoseconds.
constexpr absl::Duration kForever = absl::Hours(24 * 365);

absl::Status WrittenTwice(std::string_view key) {
  return absl::InvalidArgumentError(
      absl::StrCat("a catalog commit writes '", std::string(key), "' twice"));
}

}  // namespace

Deadline DeadlineIn(absl::Duration timeout) {
  return std::chrono::steady_clock::now() +
         absl::ToChronoNanoseconds(std::clamp(timeout, absl::ZeroDuration(), kForever));
}

absl::Duration TimeLeft(Deadline deadline) {
  return absl::FromChrono(deadline - std::chrono::steady_clock::now());
}

absl::Status CheckTransaction(const Catalog::Transaction& transaction) {
  const size_t operations =
      std::max(transaction.conditions.size(), transaction.puts.size() + transaction.deletes.size());
  if (operations > Catalog::kMaxCommitOperations) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a catalog commit of %d operations is over the limit, %d", operations,
                        Catalog::kMaxCommitOperations));
  }
  size_t bytes = 0;
  bool bad_key = false;
  const auto bad = [](const std::string& key) { return key.empty() || key.size() > kMaxKeyBytes; };
  for (const Catalog::Condition& condition : transaction.conditions) {
    bytes += condition.key.size();
    bad_key |= bad(condition.key);
  }
  std::set<std::string_view> written;
  for (const Catalog::Put& put : transaction.puts) {
    bytes += put.key.size() + put.value.size();
    bad_key |= bad(put.key);
    if (!written.insert(put.key).second) return WrittenTwice(put.key);
  }
  for (const Catalog::Delete& deletion : transaction.deletes) {
    // etcd is sent both ends of a range.
    bytes += deletion.key.size() * (deletion.prefix ? 2 : 1);
    bad_key |= !deletion.prefix && bad(deletion.key);
    const auto next = written.lower_bound(deletion.key);
    if (next == written.end()) continue;
    if (deletion.prefix ? next->starts_with(deletion.key) : *next == deletion.key) {
      return WrittenTwice(*next);
    }
  }
  if (bad_key) {
    return absl::InvalidArgumentError(
        absl::StrCat("a catalog key must have 1 to ", kMaxKeyBytes, " bytes"));
  }
  if (bytes > Catalog::kMaxCommitBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a catalog commit of %d bytes is over the limit, %d", bytes, Catalog::kMaxCommitBytes));
  }
  return absl::OkStatus();
}

absl::Duration LeaseLife(absl::Duration ttl) {
  return absl::Ceil(std::clamp(ttl, absl::Seconds(2), kForever), absl::Seconds(1));
}

std::string PrefixEnd(std::string prefix) {
  while (prefix.ends_with('\xff')) prefix.pop_back();
  if (!prefix.empty()) ++prefix.back();
  return prefix;
}

absl::Status LeaseEndedError() { return absl::NotFoundError("the catalog lease has ended"); }

absl::Status HistoryGoneError(Catalog::Revision after) {
  return absl::OutOfRangeError(
      absl::StrCat("the catalog's history does not include revision ", after));
}

}  // namespace ptc
