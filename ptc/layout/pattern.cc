#include "ptc/layout/pattern.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"
#include "re2/set.h"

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

Pattern Pattern::Literal(const std::string& text) {
  return Compile(RE2::QuoteMeta(text)).value_or(Pattern());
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

// RE2 shares the work on a set's patterns only as far as they begin alike, with plain characters.
// For others, each state of its automaton costs as much as the whole set. So sets are kept small.
struct PatternList::Group {
  static constexpr size_t kMaxPatterns = 256;

  explicit Group(absl::Span<const Pattern> members) : patterns(members.begin(), members.end()) {
    RE2::Options options(RE2::Quiet);
    options.set_max_mem(16 << 20);
    set.emplace(options, RE2::UNANCHORED);
    const auto add = [&](const Pattern& pattern) {
      const std::string text = pattern.text();
      absl::string_view rest = text;
      // A search needs no such beginning.
      if (!absl::ConsumePrefix(&rest, ".*?")) absl::ConsumePrefix(&rest, ".*");
      return set->Add({rest.data(), rest.size()}, nullptr) >= 0;
    };
    if (!std::ranges::all_of(patterns, add) || !set->Compile()) set.reset();
  }

  // In any order.
  std::vector<int> Matches(absl::string_view name) const {
    std::vector<int> indices;
    RE2::Set::ErrorInfo error{};
    if (set && (set->Match({name.data(), name.size()}, &indices, &error) ||
                error.kind == RE2::Set::kNoError)) {
      return indices;
    }
    indices.clear();
    for (int index = 0; index < patterns.size(); ++index) {
      if (patterns[index].Matches(name)) indices.push_back(index);
    }
    return indices;
  }

  std::vector<Pattern> patterns;
  // Null if the patterns are too large for one automaton.
  std::optional<RE2::Set> set;
};

PatternList::PatternList(absl::Span<const Pattern> patterns) {
  for (size_t first = 0; first < patterns.size(); first += Group::kMaxPatterns) {
    groups_.push_back(std::make_shared<const Group>(patterns.subspan(first, Group::kMaxPatterns)));
  }
}

std::optional<int> PatternList::FirstMatch(absl::string_view name) const {
  for (size_t group = 0; group < groups_.size(); ++group) {
    const std::vector<int> indices = groups_[group]->Matches(name);
    if (!indices.empty()) return group * Group::kMaxPatterns + std::ranges::min(indices);
  }
  return std::nullopt;
}

std::vector<int> PatternList::Matches(absl::string_view name) const {
  std::vector<int> indices;
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const int index : groups_[group]->Matches(name)) {
      indices.push_back(group * Group::kMaxPatterns + index);
    }
  }
  return indices;
}

}  // namespace ptc
