// What workers may save and load, and what they are told otherwise.

#include "ptc/manifest/part.h"

#include <array>

#include "ptc/manifest/manifest.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

using testing::ElementsAre;

constexpr auto kStated = Array::Kind::kStated;
constexpr auto kPerRank = Array::Kind::kPerRank;
constexpr DType kF32 = DType::kF32;

auto Invalid(const std::string& text) {
  return FailsWith(absl::StatusCode::kInvalidArgument, text);
}

Array Stated(std::vector<Array::PlacedBox> boxes) {
  return {"s", kF32, {4}, kStated, {8}, std::move(boxes)};
}

class PartTest : public testing::Test {
 protected:
  absl::StatusOr<Part> Save(int rank, const std::vector<Array>& arrays,
                            const Manifest* previous = nullptr) const {
    return LayOutSave(spec_, mesh_, rank, arrays, previous);
  }

  absl::StatusOr<Manifest> Build(const std::vector<Array>& first,
                                 const std::vector<Array>& second) {
    PTC_ASSIGN_OR_RETURN(parts_[0], Save(0, first));
    PTC_ASSIGN_OR_RETURN(parts_[1], Save(1, second));
    return Manifest::Build(spec_, mesh_, {&parts_[0], &parts_[1]}, nullptr);
  }

  Spec spec_ = ParseSpec(R"({
      "rules": [{"match": "^w", "split": [{"axis": "tp", "dim": 0}]}, {"match": "end", "stages": ["last"]}],
      "flat": [{"name": "buffer", "match": "^m$", "style": "zero1"}],
      "tensors": [{"name": "w", "dtype": "BF16", "shape": [6, 4]},
                  {"name": "m", "dtype": "F32", "shape": [3]}]})")
                   .value();
  Mesh mesh_ = ParseMesh(spec_, "tp=2").value();
  std::array<Part, 2> parts_;
};

TEST_F(PartTest, ABadSaveNamesTheArrayAndWhatWasExpected) {
  const int64_t huge = INT64_MAX;
  const std::vector<std::pair<Array, std::string>> cases = {
      {{"", kF32, {1}}, "'' is not a valid name"},
      {{"a\tb", kF32, {1}}, "'a\\tb' is not a valid name"},
      {{"a", kF32, {-1}}, "array 'a': shape [-1] has a negative size"},
      {{"a", kF32, {huge, 0, huge}}, "is too large"},
      {{"a", kF32, Dims(17, 1)}, "has 17 dimensions"},
      {{.name = "a", .dtype = kF32, .opaque = true}, "must be U8"},
      {{"w", kF32, {3, 4}}, "array 'w' has dtype F32, but the spec has BF16"},
      {{"w", DType::kBF16, {6, 4}},
       "array 'w' has shape [6, 4]; expected [3, 4], the share of rank 0 of tp=2 in [6, 4]"},
      {{"w", DType::kBF16, {3, 4}, kStated, {7, 4}},
       "global shape [7, 4], but the spec has [6, 4]"},
      {{"w2", kF32, {3}}, "array 'w2' of shape [3] is split by a rule, but its global shape is"},
      {{"m", kF32, {3}}, "part of the spec's flat buffer 'buffer'"},
      {{"buffer", kF32, {3}}, "array 'buffer' has shape [3]; expected [4]"},
      {{"buffer", DType::kI32, {4}}, "has dtype I32, but the spec has F32"},
      {{"s", kF32, {4}, kStated, {huge}}, "array 's': its tensor: shape"},
      {Stated({{{6}, {4}, {0}}}), "shape [4] at [6] does not lie within the tensor, of shape [8]"},
      {Stated({{{huge}, {4}, {0}}}), "does not lie within the tensor"},
      {Stated({{{0}, {-1}, {0}}}), "does not lie within the tensor"},
      {Stated({{{0, 0}, {4}, {0}}}), "does not lie within the tensor"},
      {Stated({{{0}, {4}, {1}}}), "does not lie within the array"},
      {Stated({{{0}, {2}, {0}}, {{1}, {2}, {2}}}), "[0:2] and [1:3] overlap in the tensor"},
      {Stated({{{0}, {2}, {0}}, {{4}, {2}, {1}}}), "overlap in the array"},
  };
  for (const auto& [array, message] : cases) EXPECT_THAT(Save(0, {array}), Invalid(message));
  EXPECT_THAT(Save(0, {{"a"}, {"a"}}), Invalid("array 'a': the name is given twice"));
  EXPECT_THAT(Save(0, {Stated({}), {"s"}}), Invalid("array 's': the name is given twice"));
  EXPECT_OK(Save(0, {Stated({{{0}, {4}, {0}}}), Stated({{{4}, {4}, {0}}})}));
  EXPECT_THAT(Save(2, {}), Invalid("no rank 2"));
  mesh_ = ParseMesh(spec_, "pp=2").value();
  EXPECT_THAT(Save(0, {{"end", kF32, {1}}}), Invalid("array 'end' is not on rank 0 of pp=2"));
}

TEST_F(PartTest, UnsignedArraysStandForBf16) {
  ASSERT_OK_AND_ASSIGN(const Part part, Save(1, {{"w", DType::kU16, {3, 4}}}));
  EXPECT_THAT(part.shards,
              ElementsAre(Shard{"w", DType::kBF16, {3, 4}, {{{0, {{3, 6}, {0, 4}}}, 0, {4, 1}}}}));
}

TEST_F(PartTest, TheSnapshotBeforeGivesGlobalShapesAndDtypes) {
  const Array whole{"w2", DType::kBF16, {5}, kStated, {5}, {{{0}, {5}, {0}}}};
  ASSERT_OK_AND_ASSIGN(const Manifest previous, Build({whole}, {}));
  ASSERT_OK_AND_ASSIGN(const Part part, Save(1, {{"w2", DType::kU16, {2}}}, &previous));
  EXPECT_THAT(part.tensors, ElementsAre(Tensor{"w2", DType::kBF16, {5}}));
}

TEST_F(PartTest, PartsThatDisagreeOrLeaveGapsDoNotCommit) {
  EXPECT_THAT(Build({{"a", kF32, {2}}}, {{"a", kF32, {3}}}),
              Invalid("'a' is F32 [2] on rank 0, but F32 [3] on rank 1"));
  EXPECT_THAT(Build({{"a", kF32, {2}}}, {{"a", kF32, {2}, kPerRank}}),
              Invalid("'a' is a per-rank value on rank 1, but not on rank 0"));
  EXPECT_THAT(Build({{"w", DType::kBF16, {3, 4}}}, {}), Invalid("no rank saved 'w' [3:6, 0:4]"));
  EXPECT_THAT(Build({Stated({{{0}, {4}, {0}}})}, {Stated({{{5}, {3}, {0}}, {{9}, {0}, {4}}})}),
              Invalid("no rank saved 's' [4:5]"));
}

TEST_F(PartTest, ABadLoadNamesTheArrayAndWhatTheSnapshotHas) {
  ASSERT_OK_AND_ASSIGN(const Manifest manifest, Build({{"a", kF32, {2}}}, {}));
  const auto load = [&](const Array& array) {
    return LayOutLoad(spec_, mesh_, 0, {array}, manifest);
  };
  EXPECT_THAT(load({"b"}), FailsWith(absl::StatusCode::kNotFound, "no tensor 'b'"));
  EXPECT_THAT(load({"buffer", kF32, {4}}), FailsWith(absl::StatusCode::kNotFound, "no tensor 'm'"));
  EXPECT_THAT(load({"a", DType::kI32, {2}}), Invalid("dtype I32, but the snapshot has F32"));
  EXPECT_THAT(load({"a", kF32, {3}}), Invalid("array 'a' has shape [3]; expected [2]"));
  EXPECT_THAT(load({"a", kF32, {2}, kStated, {4}}), Invalid("[4], but the snapshot has [2]"));
}

TEST_F(PartTest, ManifestSurvivesItsStoredFormAndDamageIsFound) {
  ASSERT_OK_AND_ASSIGN(
      const Manifest manifest,
      Build({Stated({{{0}, {4}, {0}}}), {"rng", kF32, {}, kPerRank}},
            {Stated({{{4}, {4}, {0}}}), {.name = "lr", .shape = {9}, .opaque = true}}));
  const std::string text = manifest.Serialize();
  EXPECT_EQ(text,
            "ptc-manifest 1\nlesson\t\t\t0\t\nlesson\ts\ttp:0:0\t0\t\ntensor\tlr\tU8\t9\t\to\t0\n"
            "tensor\trng\tF32\t\t0\t\t0\ntensor\ts\tF32\t8\t\t\t1\nend");
  ASSERT_OK_AND_ASSIGN(const Manifest parsed, Manifest::Parse(text));
  EXPECT_EQ(parsed.tensors(), manifest.tensors());
  EXPECT_EQ(parsed.Serialize(), text);
  for (size_t size = 0; size < text.size(); ++size) {
    EXPECT_THAT(Manifest::Parse(text.substr(0, size)), FailsWith(absl::StatusCode::kDataLoss, ""));
  }
  EXPECT_THAT(Manifest::Parse("ptc-manifest 1\ntensor\ta\tU8\t9\t\t\t0\nend"),
              FailsWith(absl::StatusCode::kDataLoss, "line 2"));
}

TEST_F(PartTest, UnequalReplicasAreReportedByName) {
  const std::vector<Array> arrays = {
      {"b", kF32, {2}}, {"w", DType::kBF16, {3, 4}}, {"rng", kF32, {}, kPerRank}, {"a", kF32, {}}};
  ASSERT_OK(Build(arrays, arrays));
  const ReplicaCheck check({&parts_[0], &parts_[1]});
  using Digests = std::vector<uint64_t>;
  EXPECT_THAT(check.Unequal({Digests{1, 2, 3, 4}, Digests{1, 6, 7, 4}}), ElementsAre());
  EXPECT_THAT(check.Unequal({Digests{1, 2, 3, 4}, Digests{5, 6, 7, 8}}), ElementsAre("a", "b"));
}

}  // namespace
}  // namespace ptc
