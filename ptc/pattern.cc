#include "ptc/pattern.h"

#include "absl/strings/str_cat.h"
#include "re2/re2.h"

namespace ptc {

absl::StatusOr<Pattern> Pattern::Compile(const std::string& text) {
  RE2::Options options(RE2::Quiet);
  // A spec may have thousands of patterns.
  options.set_max_mem(1 << 20);
  Pattern pattern;
  pattern.expression_ = std::make_shared<const RE2>(text, options);
  if (!pattern.expression_->ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", text, "' is not an RE2 pattern: ", pattern.expression_->error()));
  }
  return pattern;
}

bool Pattern::Matches(absl::string_view name) const {
  return expression_ && RE2::PartialMatch({name.data(), name.size()}, *expression_);
}

std::optional<absl::string_view> Pattern::Capture(absl::string_view name) const {
  re2::StringPiece group;
  if (!expression_ || !RE2::PartialMatch({name.data(), name.size()}, *expression_, &group)) {
    return std::nullopt;
  }
  return absl::string_view(group.data(), group.size());
}

int Pattern::group_count() const {
  return expression_ ? expression_->NumberOfCapturingGroups() : 0;
}

std::string Pattern::text() const { return expression_ ? expression_->pattern() : ""; }

}  // namespace ptc
