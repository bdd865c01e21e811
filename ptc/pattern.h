#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace ptc {

// An RE2 expression that matches anywhere in a name. Cheap to copy, and thread-safe. The default
// matches nothing.
class Pattern {
 public:
  static absl::StatusOr<Pattern> Compile(const std::string& text);

  bool Matches(absl::string_view name) const;
  // What the first group matched, if the pattern matches.
  std::optional<absl::string_view> Capture(absl::string_view name) const;
  int group_count() const;
  std::string text() const;

 private:
  std::shared_ptr<const re2::RE2> expression_;
};

}  // namespace ptc
