// Short forms of catalog calls, which fail the test on an error.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/catalog/catalog.h"
#include "tests/status_matchers.h"

namespace ptc {

// For waits that something else is to end.
inline constexpr absl::Duration kLong = absl::Seconds(60);

inline Catalog::Revision Write(Catalog& catalog, const Catalog::Transaction& transaction) {
  const Catalog::Revision revision = catalog.Commit(transaction).value().value_or(0);
  EXPECT_GT(revision, 0) << "a condition failed";
  return revision;
}

inline Catalog::Revision Put(Catalog& catalog, const std::string& key,
                             const std::string& value = "value", Catalog::LeaseId lease = 0) {
  return Write(catalog, {.puts = {{key, value, lease}}});
}

// Of a listing, or of changes.
inline std::vector<std::string> KeysOf(const auto& found) {
  std::vector<std::string> keys;
  keys.reserve(found.entries.size());
  for (const Catalog::Entry& entry : found.entries) keys.push_back(entry.key);
  return keys;
}

inline std::vector<std::string> Keys(Catalog& catalog, const std::string& prefix = "") {
  return KeysOf(catalog.List(prefix).value());
}

// The keys that watches report from `after` until they reach the revision `last`.
inline std::set<std::string> Changed(Catalog& catalog, const std::string& prefix,
                                     Catalog::Revision after, Catalog::Revision last) {
  std::set<std::string> keys;
  while (after < last) {
    const Catalog::Changes changes = catalog.Watch(prefix, after, kLong).value();
    const std::vector<std::string> changed = KeysOf(changes);
    EXPECT_EQ(std::set(changed.begin(), changed.end()).size(), changed.size());
    if (changed.empty()) break;
    keys.insert(changed.begin(), changed.end());
    after = changes.revision;
  }
  return keys;
}

// Adds one to the number under `key`, by compare-and-swap.
inline absl::Status Increment(Catalog& catalog, const std::string& key) {
  while (true) {
    PTC_ASSIGN_OR_RETURN(const auto found, catalog.Get(key));
    const Catalog::Entry entry = found.value_or(Catalog::Entry{.value = "0"});
    PTC_ASSIGN_OR_RETURN(
        const auto revision,
        catalog.Commit({.conditions = {{key, entry.revision}},
                        .puts = {{key, absl::StrCat(std::stoi(entry.value) + 1)}}}));
    if (revision) return absl::OkStatus();
  }
}

}  // namespace ptc
