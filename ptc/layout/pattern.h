#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace ptc {

// An RE2 expression that matches anywhere in a name. Cheap to copy, and thread-safe. The default
// matches nothing.
class Pattern {
 public:
  static absl::StatusOr<Pattern> Compile(const std::string& text);
  // Matches `text` itself. REQUIRES: it is UTF-8, and no longer than a tensor's name.
  static Pattern Literal(const std::string& text);

  bool Matches(absl::string_view name) const;
  // What the first group matched, if the pattern matches.
  std::optional<absl::string_view> Capture(absl::string_view name) const;
  int group_count() const;
  std::string text() const;

 private:
  std::shared_ptr<const re2::RE2> expression_;
};

// Patterns that are searched for together, hundreds at the cost of one. Thread-safe.
class PatternList {
 public:
  PatternList() = default;
  // REQUIRES: none is the default pattern.
  explicit PatternList(absl::Span<const Pattern> patterns);

  // The index of the first pattern that matches.
  std::optional<int> FirstMatch(absl::string_view name) const;
  // The indices of all that do, in any order.
  std::vector<int> Matches(absl::string_view name) const;

 private:
  struct Group;
  std::vector<std::shared_ptr<const Group>> groups_;
};

}  // namespace ptc
