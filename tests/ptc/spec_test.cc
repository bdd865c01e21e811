#include "ptc/layout/spec.h"

#include <algorithm>

#include "ptc/layout/builtin_specs.h"
#include "ptc/layout/spec_data.h"
#include "ptc/manifest/part.h"
#include "ptc/plan/planner.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

using testing::ElementsAre;

// A spec with one split and one tensor of shape [6, 4].
std::string WithSplit(const std::string& split) {
  return R"({"rules": [{"match": "w", "split": [)" + split +
         R"(]}], "tensors": [{"name": "w", "dtype": "F32", "shape": [6, 4]}]})";
}

std::string WithShape(const std::string& shape) {
  return R"({"tensors": [{"name": "w", "dtype": "F32", "shape": )" + shape + "}]}";
}

TEST(SpecTest, ReadsFilesAsPeopleSaveThem) {
  const std::string plain =
      "{\r\n// Weights\r\n\"tensors\": [{\"name\": \"w\", \"dtype\": \"float32\", "
      "\"shape\": [6.0, 4e0]}]}\r\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : plain) utf16 += {c, '\0'};
  for (const std::string& text : {plain, "\xef\xbb\xbf" + plain, utf16}) {
    ASSERT_OK_AND_ASSIGN(const Spec spec, ParseSpec(text));
    EXPECT_THAT(spec.tensors(), ElementsAre(Tensor{"w", DType::kF32, {6, 4}}));
  }
  EXPECT_OK(ParseSpec(""));
}

// As it is in memory, or with the bytes of each unit the other way round.
template <typename Unit>
std::string BytesOf(std::basic_string<Unit> text, bool swapped) {
  if (swapped) std::ranges::reverse(text);
  std::string bytes(reinterpret_cast<const char*>(text.data()), text.size() * sizeof(Unit));
  if (swapped) std::ranges::reverse(bytes);
  return bytes;
}

TEST(SpecTest, ReadsUtf16AndUtf32InEitherOrderWithOrWithoutAMark) {
  const std::u16string narrow = uR"({"tensors": [{"name": "é😀", "dtype": "U8", "shape": []}]})";
  const std::u32string wide = UR"({"tensors": [{"name": "é😀", "dtype": "U8", "shape": []}]})";
  for (const bool swapped : {false, true}) {
    for (const std::string& text :
         {BytesOf(narrow, swapped), BytesOf(u"\ufeff" + narrow, swapped),
          BytesOf(u"\ufeff\ufeff" + narrow, swapped), BytesOf(narrow, swapped) + "\n",
          BytesOf(wide, swapped), BytesOf(U"\ufeff" + wide, swapped)}) {
      ASSERT_OK_AND_ASSIGN(const Spec spec, ParseSpec(text));
      EXPECT_THAT(spec.tensors(), ElementsAre(Tensor{"é😀", DType::kU8, {}}));
    }
    EXPECT_OK(ParseSpec(BytesOf<char16_t>(u"\ufeff", swapped)));
    EXPECT_THAT(ParseSpec(BytesOf<char16_t>(u"{\"\xd800\": 1}", swapped)),
                FailsWith(absl::StatusCode::kInvalidArgument, "not valid UTF-16"));
  }
}

TEST(SpecTest, OfThousandsOfRulesTheFirstThatMatchesApplies) {
  std::string rules = R"({"match": "^w7$"}, {"match": ".*w9[0-9]\\b"})";
  std::vector<Tensor> tensors;
  for (int number = 0; number < 1000; ++number) {
    absl::StrAppend(&rules, R"(, {"match": "w)", number, R"($"})");
    if (number != 600) tensors.push_back({absl::StrCat("w", number)});
  }
  ASSERT_OK_AND_ASSIGN(const Spec spec, ParseSpec(R"({"rules": [)" + rules + "]}"));
  const std::vector<std::string> warnings = spec.Warnings(tensors);
  ASSERT_EQ(warnings.size(), 12);
  EXPECT_EQ(warnings.front(),
            "rules[9] ('w7$') matches no tensor that an earlier rule does not take first");
  EXPECT_EQ(warnings.back(), "rules[602] ('w600$') matches no tensor");
  EXPECT_EQ(spec.data().FindRule("w95"), &spec.data().rules[1]);
  EXPECT_EQ(spec.data().FindRule("w999"), &spec.data().rules[1001]);
  EXPECT_EQ(spec.data().FindRule("v"), nullptr);
}

TEST(SpecTest, AnErrorNamesThePlace) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{\n\"rules\": [,]}", "not valid JSON: line 2, column 11"},
      {"[]", "expected an object, not a list"},
      {R"({"version": 2, "new": 1})", "version: this release reads version 1, not 2"},
      {R"({"rule": []})", "unknown key 'rule'"},
      {R"({"rules": [{"match": "a"}, {"match": "a", "match": "b"}]})",
       "rules[1].match: this key is given twice"},
      {R"({"rules": [{}]})", "rules[0].match: missing"},
      {R"({"rules": [{"match": "("}]})", "rules[0].match: '(' is not an RE2 pattern"},
      {R"({"rules": [{"match": "", "stages": ["middle"]}]})", "rules[0].stages[0]: expected"},
      {R"({"layers": {"pattern": "layers", "count": 2}})", "layers.pattern: needs a group"},
      {R"j({"layers": {"pattern": "(\\d)", "count": 2, "map": {"2": [0]}}})j",
       "layers.map.2: has 1 items, but count is 2"},
      {R"j({"layers": {"pattern": "(\\d)", "count": 2},
           "tensors": [{"name": "l2", "dtype": "U8", "shape": []}]})j",
       "'l2' of shape []: layers.pattern finds '2'"},
      {R"({"meshes": {"8": "tp=4"}})", "meshes.8: tp=4 has 4 ranks, not 8"},
      {R"({"flat": [{"name": "b", "match": "x", "style": "zero1"}]})",
       "flat[0].match: matches none"},
      {WithSplit(R"({"axis": "tp", "dims": 0})"), "rules[0].split[0]: unknown key 'dims'"},
      {WithSplit(R"({"axis": "xp", "dim": 0})"), "rules[0].split[0].axis: unknown axis 'xp'"},
      {WithSplit(R"({"axis": "tp", "dim": "0"})"), "rules[0].split[0].dim: expected a whole"},
      {WithSplit(R"({"axis": "tp", "dim": 2})"), "rules[0].split[0]: there is no dim 2"},
      {WithSplit(R"({"axis": "tp", "dim": 0, "sections": [2, 3]})"),
       "'w' of shape [6, 4]: rules[0].split[0]: the sections add up to 5, but dim 0 has size 6"},
      {WithSplit(R"({"axis": "tp", "dim": 0, "sections": 4})"), "not 4 equal sections"},
      {WithSplit(R"({"axis": "tp", "dim": 0, "unit": 4})"), "unit is 4, which does not divide 6"},
      {WithSplit(R"({"axis": "tp", "dim": 0}, {"axis": "tp", "dim": 1})"),
       "rules[0].split[1]: axis tp cuts twice"},
      {WithShape("[-1]"), "tensors[0].shape[0]: expected a whole number from 0"},
      {WithShape("[1.5]"), "not 1.5"},
      {WithShape("[99999999999999999999]"), "tensors[0].shape[0]: expected"},
      {WithShape("[4294967296, 4294967296]"),
       "tensors[0]: w: shape [4294967296, 4294967296] is too"},
      {WithShape("[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]"), "has 17 items; the limit is 16"},
      {WithShape(std::string(100000, '[')), "nested more than 16 levels"},
      {std::string(kMaxSpecBytes + 1, ' '), "at most 64 MiB"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(ParseSpec(text), FailsWith(absl::StatusCode::kInvalidArgument, message));
  }
}

TEST(SpecTest, RefusesAxesThatWouldLeavePartsOnNoRank) {
  const std::string tensors = R"("tensors": [{"name": "e0", "dtype": "U8", "shape": [4]}]})";
  const std::string experts = R"j({"experts": {"pattern": "e(\\d)", "count": 2}, )j";
  EXPECT_THAT(
      ParseSpec(experts + R"("rules": [{"match": "", "split": {"axis": "ep", "dim": 0}}], )" +
                tensors),
      FailsWith(absl::StatusCode::kInvalidArgument, "axis ep places or cuts it twice"));
  EXPECT_THAT(ParseSpec(experts + R"("expert_grid": [{"axis": "edp"}],
                  "rules": [{"match": "", "split": {"axis": "edp", "dim": 0}}], )" +
                        tensors),
              FailsWith(absl::StatusCode::kInvalidArgument, "only one is of the expert_grid"));
}

TEST(SpecTest, WarnsOfRulesThatApplyToNothing) {
  ASSERT_OK_AND_ASSIGN(const Spec spec, ParseSpec(R"({
      "rules": [{"match": "w"}, {"match": "typo"}, {"match": "^w$"}, {"match": ""}],
      "tensors": [{"name": "w", "dtype": "U8", "shape": []}]})"));
  EXPECT_THAT(
      spec.Warnings(spec.tensors()),
      ElementsAre("rules[1] ('typo') matches no tensor",
                  "rules[2] ('^w$') matches no tensor that an earlier rule does not take first"));
  EXPECT_THAT(spec.Warnings({}), ElementsAre());
}

TEST(BuiltinSpecTest, HasThePublishedNumberOfParameters) {
  const std::vector<std::pair<std::string, int64_t>> models = {
      {"gpt2", 124'439'808},        {"gpt2-xl", 1'557'611'200},
      {"llama3-8b", 8'030'261'248}, {"llama3-405b", 405'853'388'800},
      {"mixtral", 46'702'792'704},  {"mixtral,mlp=stacked", 46'702'792'704}};
  for (const auto& [name, expected] : models) {
    ASSERT_OK_AND_ASSIGN(const Spec spec, ParseSpec(*BuiltinSpec(name)));
    int64_t parameters = 0;
    for (const Tensor& tensor : spec.tensors()) {
      if (tensor.dtype == DType::kBF16) parameters += Volume(tensor.shape);
    }
    EXPECT_EQ(parameters, expected) << name;
  }
}

TEST(BuiltinSpecTest, EveryFamilyGoesWithEveryWayToShard) {
  for (const std::string family : {"gpt2", "llama", "mixtral", "mixtral,mlp=stacked",
                                   "megatron-gpt", "megatron-gpt,mlp=swiglu"}) {
    for (const char* shard : {"none", "fsdp", "zero1", "zero2", "zero3", "megatron"}) {
      SCOPED_TRACE(family + " " + shard);
      ASSERT_OK_AND_ASSIGN(const Spec spec,
                           ParseSpec(*BuiltinSpec(family + ",layers=2,shard=" + shard)));
      EXPECT_THAT(spec.Warnings(spec.tensors()), ElementsAre());
      const Origin origin{spec, *ParseMesh(spec, "tp=2,dp=2"), *ParseDevices("a:0-3")};
      ASSERT_OK_AND_ASSIGN(
          const Plan plan,
          PlanOffline(origin, spec, {*ParseMesh(spec, "pp=2,ep=2,dp=3"), *ParseDevices("b:0-11")}));
      EXPECT_EQ(plan.network_bytes, plan.state_bytes);
    }
  }
}

// What the last rank's bare array holds of its tensor.
std::vector<Box> BoxesOfLastRank(const std::string& builtin, const std::string& mesh_text,
                                 const Array& array) {
  const Spec spec = ParseSpec(*BuiltinSpec(builtin + ",layers=1,hidden=32,ffn=6")).value();
  const Mesh mesh = ParseMesh(spec, mesh_text).value();
  const Part part = LayOutSave(spec, mesh, mesh.size() - 1, {array}, nullptr).value();
  std::vector<Box> boxes;
  for (const Piece& piece : part.shards[0].pieces) boxes.push_back(piece.region.box);
  return boxes;
}

TEST(BuiltinSpecTest, ARankHasTheSameRowsOfTheGateAndOfTheUpProjection) {
  EXPECT_THAT(BoxesOfLastRank("megatron-gpt,mlp=swiglu", "tp=2",
                              {"decoder.layers.0.mlp.linear_fc1.weight", DType::kBF16, {6, 32}}),
              ElementsAre(Box{{3, 6}, {0, 32}}, Box{{9, 12}, {0, 32}}));
  EXPECT_THAT(
      BoxesOfLastRank("mixtral,mlp=stacked", "ep=2,tp=2",
                      {"model.layers.0.mlp.experts.gate_up_proj", DType::kBF16, {4, 6, 32}}),
      ElementsAre(Box{{4, 8}, {3, 6}, {0, 32}}, Box{{4, 8}, {9, 12}, {0, 32}}));
  EXPECT_THAT(BoxesOfLastRank("mixtral,mlp=stacked", "ep=2,tp=2",
                              {"model.layers.0.mlp.experts.down_proj", DType::kBF16, {4, 32, 3}}),
              ElementsAre(Box{{4, 8}, {0, 32}, {3, 6}}));
}

TEST(BuiltinSpecTest, BadNamesAndOptionsListTheGoodOnes) {
  EXPECT_THAT(BuiltinSpec("bert"), FailsWith(absl::StatusCode::kNotFound, "gpt2, gpt2-medium"));
  for (const auto& [text, message] : {std::pair{"llama,depth=2", "the options are layers, hidden"},
                                      {"llama,layers=0", "layers must be"},
                                      {"llama,heads=5", "does not divide hidden"},
                                      {"gpt2,experts=2", "gpt2 has no experts"},
                                      {"llama,mlp=stacked", "mlp must be"},
                                      {"gpt2,mlp=swiglu", "mlp must be"},
                                      {"gpt2,shard=ddp", "shard must be"}}) {
    EXPECT_THAT(BuiltinSpec(text), FailsWith(absl::StatusCode::kInvalidArgument, message));
  }
}

}  // namespace
}  // namespace ptc
