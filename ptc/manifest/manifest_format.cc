// A manifest as text. After the header come lines of tab-separated fields:
//
//   lesson  FLAGS  AXIS:DIM:SIGHTING,...  STAGE_COUNT  STAGE,...
//   tensor  NAME  DTYPE  SIZE,...  OWNER_RANK  FLAGS  LESSON_NUMBER
//   end

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ptc/manifest/manifest.h"

namespace ptc {
namespace {

constexpr const char* kHeader = "ptc-manifest 1";

using Fields = std::vector<absl::string_view>;

template <typename List>
bool ReadNumbers(absl::string_view text, List& numbers) {
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(item, &numbers.emplace_back())) return false;
  }
  return true;
}

bool ReadLearned(const Fields& fields, LearnedLayout& learned) {
  if (fields.size() != 5) return false;
  learned.stated = absl::StrContains(fields[1], 's');
  learned.misfit = absl::StrContains(fields[1], 'm');
  learned.everywhere = absl::StrContains(fields[1], 'e');
  for (const absl::string_view item : absl::StrSplit(fields[2], ',', absl::SkipEmpty())) {
    const Fields parts = absl::StrSplit(item, ':');
    LearnedLayout::Cut& cut = learned.cuts.emplace_back();
    cut.axis = std::string(parts[0]);
    if (parts.size() != 3 || !absl::SimpleAtoi(parts[1], &cut.dim) ||
        !absl::SimpleAtoi(parts[2], &cut.sighting)) {
      return false;
    }
  }
  return absl::SimpleAtoi(fields[3], &learned.stage_count) &&
         ReadNumbers(fields[4], learned.stages);
}

bool ReadTensor(const Fields& fields, absl::Span<const LearnedLayout> learned_layouts,
                Tensor& tensor, int& learned) {
  if (fields.size() != 7) return false;
  const absl::StatusOr<DType> dtype = ParseDType(fields[2]);
  if (!dtype.ok() || !ReadNumbers(fields[3], tensor.shape) ||
      !CheckShape(tensor.shape, ElementBytes(*dtype)).ok() || !CheckTensorName(fields[1]).ok() ||
      !absl::SimpleAtoi(fields[6], &learned) || learned < 0 || learned >= learned_layouts.size()) {
    return false;
  }
  if (!fields[4].empty() &&
      (!absl::SimpleAtoi(fields[4], &tensor.owner_rank.emplace()) || *tensor.owner_rank < 0)) {
    return false;
  }
  tensor.name = std::string(fields[1]);
  tensor.dtype = *dtype;
  tensor.opaque = absl::StrContains(fields[5], 'o');
  const std::vector<LearnedLayout::Cut>& cuts = learned_layouts[learned].cuts;
  return std::all_of(cuts.begin(), cuts.end(), [&](const LearnedLayout::Cut& cut) {
    return cut.dim < static_cast<int>(tensor.shape.size());
  });
}

}  // namespace

std::string Manifest::Serialize() const {
  std::string text = absl::StrCat(kHeader, "\n");
  const auto format_cut = [](std::string* out, const LearnedLayout::Cut& cut) {
    absl::StrAppend(out, cut.axis, ":", cut.dim, ":", cut.sighting);
  };
  for (const LearnedLayout& learned : learned_layouts_) {
    absl::StrAppend(&text, "lesson\t", learned.stated ? "s" : "", learned.misfit ? "m" : "",
                    learned.everywhere ? "e" : "", "\t",
                    absl::StrJoin(learned.cuts, ",", format_cut), "\t", learned.stage_count, "\t",
                    absl::StrJoin(learned.stages, ","), "\n");
  }
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const Tensor& tensor = tensors_[index];
    absl::StrAppend(&text, "tensor\t", tensor.name, "\t", ToString(tensor.dtype), "\t",
                    absl::StrJoin(tensor.shape, ","), "\t",
                    tensor.owner_rank ? absl::StrCat(*tensor.owner_rank) : "", "\t",
                    tensor.opaque ? "o" : "", "\t", learned_indices_[index], "\n");
  }
  return text + "end";
}

absl::StatusOr<Manifest> Manifest::Parse(absl::string_view text) {
  const Fields lines = absl::StrSplit(text, '\n');
  if (lines.empty() || lines.front() != kHeader) {
    return absl::DataLossError("the manifest is damaged, or a later release wrote it");
  }
  if (lines.back() != "end") return absl::DataLossError("the manifest is cut short");
  Manifest manifest;
  std::string last_key;
  for (size_t line = 1; line + 1 < lines.size(); ++line) {
    const Fields fields = absl::StrSplit(lines[line], '\t');
    if (fields[0] == "lesson" && ReadLearned(fields, manifest.learned_layouts_.emplace_back()))
      continue;
    Tensor tensor;
    int learned = 0;
    if (fields[0] != "tensor" || !ReadTensor(fields, manifest.learned_layouts_, tensor, learned) ||
        tensor.Key() <= last_key) {
      return absl::DataLossError(absl::StrCat("line ", line + 1, " of the manifest is damaged"));
    }
    last_key = tensor.Key();
    manifest.Add(std::move(tensor), learned);
  }
  return manifest;
}

}  // namespace ptc
