// The cuts that frameworks make, and the faults that other systems have had with them. The expected
// arrays are written out.

#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/ptc/fake_job.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

using Elements = std::vector<uint64_t>;
using ByRank = std::vector<Elements>;
using Shapes = std::vector<std::pair<std::string, Dims>>;
using testing::ElementsAre;
using testing::Key;

Elements Count(uint64_t first, size_t count, size_t padding = 0) {
  Elements elements(count + padding);
  std::iota(elements.begin(), elements.begin() + count, first);
  return elements;
}

Elements operator+(Elements a, const Elements& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// Every rank has a node of its own, so whatever it loads was planned for it.
class FrameworkTest : public testing::Test {
 protected:
  // The first tensor's elements count from 1, the second's from 1001, and so on.
  void Start(const std::string& rules, const Shapes& shapes) {
    std::vector<std::string> listed;
    std::vector<SavedArray> arrays;
    for (const auto& [name, shape] : shapes) {
      listed.push_back(
          absl::StrFormat(R"({"name": "%s", "dtype": "I32", "shape": %s})", name, ToString(shape)));
      arrays.push_back(
          {{name, DType::kI32, shape}, Count(1 + 1000 * arrays.size(), Volume(shape))});
    }
    tensors_ = absl::StrJoin(listed, ",");
    job_ = FakeJob::Create("", "dp=1", "n0:0").value();
    ASSERT_OK(job_->Save([&](int) { return arrays; }));
    whole_ = job_->Load(std::nullopt).value();
    UseRules(rules);
  }

  void UseRules(const std::string& rules) {
    ASSERT_OK(job_->ChangeSpec(absl::StrFormat(R"({%s, "tensors": [%s]})", rules, tensors_)));
  }

  // The ranks then save what they have loaded, which must be the same state.
  void MoveTo(const std::string& mesh, int ranks) {
    ASSERT_OK(job_->Rescale(mesh, OneDeviceEach(ranks)));
    ASSERT_OK(job_->SaveAgain());
    ASSERT_EQ(job_->Load(std::nullopt).value(), whole_);
  }

  ByRank Arrays(const std::string& name) const {
    ByRank arrays;
    for (int rank = 0; rank < job_->mesh().size(); ++rank) {
      arrays.push_back(StateOf(rank)[name].elements);
    }
    return arrays;
  }
  State StateOf(std::optional<int> rank) const { return job_->Load(rank).value(); }

  std::optional<FakeJob> job_;

 private:
  std::string tensors_;
  State whole_;
};

std::string Split(const std::string& splits) {
  return R"("rules": [{"match": "", "split": [)" + splits + "]}]";
}

TEST_F(FrameworkTest, SwiGluHalvesAreMergedApartAlsoInAdamMoments) {
  Start(Split(R"({"axis": "tp", "dim": 0, "sections": 2})"),
        {{"fc1", {4, 1}}, {"fc1.exp_avg", {4, 1}}, {"fc1.exp_avg_sq", {4, 1}}});
  MoveTo("tp=2", 2);
  EXPECT_EQ(Arrays("fc1"), (ByRank{{1, 3}, {2, 4}}));
  EXPECT_EQ(Arrays("fc1.exp_avg_sq"), (ByRank{{2001, 2003}, {2002, 2004}}));
  MoveTo("tp=1", 1);
  EXPECT_EQ(Arrays("fc1"), ByRank{Count(1, 4)});
  EXPECT_EQ(Arrays("fc1.exp_avg"), ByRank{Count(1001, 4)});
}

TEST_F(FrameworkTest, FsdpCutsTheLocalSwiGluPair) {
  Start(Split(R"({"axis": "tp", "dim": 0, "sections": [4, 4]}, {"axis": "dp", "dim": 0})"),
        {{"fc1", {8, 1}}});
  MoveTo("tp=2,dp=2", 4);
  EXPECT_EQ(Arrays("fc1"), (ByRank{{1, 2}, {3, 4}, {5, 6}, {7, 8}}));
  MoveTo("tp=2", 2);
  EXPECT_EQ(Arrays("fc1"), (ByRank{{1, 2, 5, 6}, {3, 4, 7, 8}}));
}

TEST_F(FrameworkTest, FusedQkvIsCutBySection) {
  Start(Split(R"({"axis": "tp", "dim": 0, "sections": 3})"), {{"qkv", {6}}});
  MoveTo("tp=2", 2);
  EXPECT_EQ(Arrays("qkv"), (ByRank{{1, 3, 5}, {2, 4, 6}}));
}

TEST_F(FrameworkTest, GroupedQkvChangesBetweenHuggingFacesOrderAndMegatrons) {
  // Four query heads, then two key heads and two value heads.
  Start(Split(R"({"axis": "tp", "dim": 0, "sections": [4, 2, 2], "replicate": true})"),
        {{"qkv", {8}}});
  MoveTo("tp=4", 4);
  EXPECT_EQ(Arrays("qkv"), (ByRank{{1, 5, 7}, {2, 5, 7}, {3, 6, 8}, {4, 6, 8}}));
  UseRules(Split(R"({"axis": "tp", "dim": 0, "sections": [4, 2, 2], "groups": 2})"));
  MoveTo("tp=4", 4);
  EXPECT_EQ(Arrays("qkv"), (ByRank{{1, 2}, {5, 7}, {3, 4}, {6, 8}}));
  MoveTo("tp=1", 1);
  EXPECT_EQ(Arrays("qkv"), (ByRank{{1, 2, 5, 7, 3, 4, 6, 8}}));
}

TEST_F(FrameworkTest, Conv1dWeightsChangeIntoLinearOnes) {
  Start(Split(R"({"axis": "tp", "dim": -1, "sections": 3})"), {{"c_attn", {2, 6}}});
  MoveTo("tp=2", 2);
  EXPECT_EQ(StateOf(1)["c_attn"], (Values{{2, 3}, {2, 4, 6, 8, 10, 12}}));
  UseRules(R"("rules": [{"match": "", "transpose": true,
                         "split": [{"axis": "tp", "dim": -1, "sections": 3}]}])");
  MoveTo("tp=2", 2);
  EXPECT_EQ(StateOf(1)["c_attn"], (Values{{3, 2}, {2, 8, 4, 10, 6, 12}}));
}

TEST_F(FrameworkTest, VocabularyPaddingFollowsTpAndIsZero) {
  Start(Split(R"({"axis": "tp", "dim": 0, "pad": 2})"), {{"embed", {5}}});
  MoveTo("tp=1", 1);
  EXPECT_EQ(Arrays("embed"), ByRank{Count(1, 5, 1)});
  MoveTo("tp=2", 2);
  EXPECT_EQ(Arrays("embed"), (ByRank{Count(1, 4), Count(5, 1, 3)}));
  MoveTo("tp=1", 1);
  EXPECT_EQ(Arrays("embed"), ByRank{Count(1, 5, 1)});
}

TEST_F(FrameworkTest, TrainedPaddingIsKeptAndOnlyAddedRowsAreZero) {
  Start(Split(R"({"axis": "tp", "dim": 0, "pad": 2})"), {{"embed", {5}}});
  MoveTo("tp=2", 2);
  ASSERT_OK(
      job_->Save([](int rank) { return std::vector{Bare("embed", Count(1 + 4 * rank, 4))}; }));
  MoveTo("tp=2,dp=2", 4);
  EXPECT_EQ(Arrays("embed"), (ByRank{Count(1, 4), Count(5, 4), Count(1, 4), Count(5, 4)}));
  MoveTo("tp=5", 5);
  EXPECT_EQ(Arrays("embed"), (ByRank{{1, 2}, {3, 4}, {5, 6}, {7, 8}, {0, 0}}));
  MoveTo("tp=1", 1);
  EXPECT_THAT(StateOf(0), ElementsAre(Key("embed")));
  EXPECT_EQ(Arrays("embed"), ByRank{Count(1, 6)});
  MoveTo("tp=2", 2);
  EXPECT_EQ(Arrays("embed"), (ByRank{Count(1, 4), Count(5, 2, 2)}));
}

TEST_F(FrameworkTest, TrainedPaddingGoesIntoFlatBuffersAndFurtherCuts) {
  const std::string tp = R"({"axis": "tp", "dim": 0, "pad": 4})";
  Start(Split(tp), {{"embed", {5}}});
  ASSERT_OK(job_->Save([](int) { return std::vector{Bare("embed", Count(1, 8))}; }));
  UseRules(Split(tp) + R"(, "flat": [{"name": "b", "match": "", "style": "zero1"}])");
  MoveTo("dp=3", 3);
  EXPECT_EQ(Arrays("b"), (ByRank{Count(1, 4), Count(5, 4), Count(0, 0, 4)}));
  UseRules(Split(tp + R"(, {"axis": "dp", "dim": 0})"));
  MoveTo("dp=4", 4);
  EXPECT_EQ(Arrays("embed"), (ByRank{{1, 2}, {3, 4}, {5, 6}, {7, 8}}));
}

TEST(PaddingTest, ASnapshotCommitsIfAnyRanksDaemonDoesNotKeepIt) {
  const Spec spec =
      ParseSpec("{" + Split(R"({"axis": "tp", "dim": 0, "pad": 8}, {"axis": "dp", "dim": 0})") +
                R"(, "tensors": [{"name": "embed", "dtype": "I32", "shape": [3]}]})")
          .value();
  const Mesh mesh = ParseMesh(spec, "dp=2").value();
  const Array array{"embed", DType::kI32, {4}};
  const Part first = LayOutSave(spec, mesh, 0, {array}, nullptr).value();
  const Part old = {{{"embed", DType::kI32, {3}}}, {false}, {{"embed", DType::kI32, {4}}}};
  ASSERT_OK_AND_ASSIGN(const Manifest manifest,
                       Manifest::Build(spec, mesh, {&first, &old}, nullptr));
  ASSERT_EQ(manifest.tensors().size(), 2);
  EXPECT_EQ(manifest.tensors()[1].name, "embed (padding of 3 at 3)");
  EXPECT_EQ(manifest.tensors()[1].shape, Dims{1});
  EXPECT_EQ(LayOutAll(spec, mesh, 0, manifest).value()[0].pieces.size(), 2);
  EXPECT_THAT(LayOutAll(spec, mesh, 1, manifest).value()[0].pieces, testing::IsEmpty());
}

TEST_F(FrameworkTest, WholeTensorsHaveNoPadding) {
  Start(Split(R"({"axis": "tp", "dim": 0, "pad": 1})"), {{"embed", {3}}});
  MoveTo("tp=2", 2);
  EXPECT_EQ(Arrays("embed"), (ByRank{{1, 2}, {3, 0}}));
  EXPECT_EQ(StateOf(std::nullopt)["embed"], (Values{{3}, {1, 2, 3}}));
}

TEST_F(FrameworkTest, TiedEmbeddingIsOneTensorOnBothEndStages) {
  Start(R"("rules": [{"match": "embed", "stages": ["first", "last"]}],
           "tied": [{"name": "head", "to": "embed"}])",
        {{"embed", {4, 2}}});
  MoveTo("pp=3", 3);
  EXPECT_EQ(Arrays("embed"), (ByRank{Count(1, 8), {}, Count(1, 8)}));
  const Array head{"head", DType::kI32, {4, 2}};
  EXPECT_EQ(job_->Load(2, head).value()->elements, Count(1, 8));
  ASSERT_OK(job_->Save(
      [&](int rank) { return std::vector<SavedArray>(rank == 2 ? 1 : 0, {head, Count(1, 8)}); }));
  MoveTo("pp=1", 1);
  EXPECT_THAT(StateOf(0), ElementsAre(Key("embed")));
}

TEST_F(FrameworkTest, LayersGoToVirtualStagesOrWhereAMapSays) {
  const std::string layers = R"j("layers": {"pattern": "l(\\d)", "count": 4)j";
  Start(layers + "}", {{"l0", {1}}, {"l1", {1}}, {"l2", {1}}, {"l3", {1}}});
  MoveTo("pp=2", 2);
  EXPECT_THAT(StateOf(0), ElementsAre(Key("l0"), Key("l1")));
  UseRules(layers + R"(, "virtual": 2, "map": {"3": [0, 2, 2, 1]}})");
  MoveTo("pp=2", 2);
  EXPECT_THAT(StateOf(0), ElementsAre(Key("l0"), Key("l2")));
  EXPECT_THAT(StateOf(1), ElementsAre(Key("l1"), Key("l3")));
  MoveTo("pp=3", 3);
  EXPECT_THAT(StateOf(2), ElementsAre(Key("l1"), Key("l2")));
  EXPECT_THAT(job_->Load(0, {"l4", DType::kI32, {1}}),
              FailsWith(absl::StatusCode::kNotFound, "no tensor 'l4'"));
}

TEST_F(FrameworkTest, AnEmptyShardHidesNothing) {
  Start(Split(R"({"axis": "dp", "dim": 0})"), {{"w", {5}}});
  MoveTo("dp=4", 4);
  EXPECT_EQ(Arrays("w"), (ByRank{{1, 2}, {3, 4}, {5}, {}}));
  MoveTo("dp=2", 2);
  EXPECT_EQ(Arrays("w"), (ByRank{{1, 2, 3}, {4, 5}}));
}

TEST_F(FrameworkTest, ZeroPaddingMayExceedAShard) {
  Start(R"("flat": [{"name": "b", "match": "", "style": "zero1"}])", {{"w", {3, 3}}});
  MoveTo("dp=4", 4);
  EXPECT_EQ(Arrays("b"), (ByRank{Count(1, 4), Count(5, 4), Count(9, 1, 3), Count(0, 0, 4)}));
  MoveTo("dp=2", 2);
  EXPECT_EQ(Arrays("b"), (ByRank{Count(1, 6), Count(7, 3, 3)}));
}

TEST_F(FrameworkTest, Zero3PadsEachParameter) {
  Start(R"("flat": [{"name": "b", "match": "", "style": "zero3"}])", {{"a", {3}}, {"c", {2, 2}}});
  MoveTo("dp=2", 2);
  EXPECT_EQ(Arrays("b"), (ByRank{{1, 2, 1001, 1002}, {3, 0, 1003, 1004}}));
}

TEST_F(FrameworkTest, MegatronBufferIsReversedAlignedAndPadded) {
  Start(R"("flat": [{"name": "buffer", "match": "", "style": "megatron"}])",
        {{"a", {100}}, {"b", {30}}, {"c", {200}}});
  MoveTo("dp=4", 4);
  EXPECT_EQ(Arrays("buffer"), (ByRank{Count(2001, 128), Count(2129, 72, 56),
                                      Count(1001, 30, 34) + Count(1, 64), Count(65, 36, 92)}));
  MoveTo("dp=3", 3);
  EXPECT_EQ(Arrays("buffer"), (ByRank{Count(2001, 200, 56), Count(1001, 30, 34) + Count(1, 100, 92),
                                      Count(0, 0, 256)}));
}

TEST_F(FrameworkTest, AStackedExpertTakesItsMomentsAlong) {
  Start(Split(R"({"axis": "ep", "dim": 0})"),
        {{"w", {4, 2}}, {"w.exp_avg", {4, 2}}, {"w.exp_avg_sq", {4, 2}}});
  MoveTo("ep=2", 2);
  MoveTo("ep=4", 4);
  EXPECT_EQ(StateOf(3), (State{{"w", {{1, 2}, {7, 8}}},
                               {"w.exp_avg", {{1, 2}, {1007, 1008}}},
                               {"w.exp_avg_sq", {{1, 2}, {2007, 2008}}}}));
}

TEST_F(FrameworkTest, ExpertsHaveTheirOwnGridOverTheSameRanks) {
  Start(
      R"j("expert_grid": [{"axis": "edp"}, {"axis": "expert", "size": 2}, {"axis": "etp", "size": 2}],
            "experts": {"pattern": "e(\\d)", "count": 2, "axis": "expert"},
            "rules": [{"match": "^e", "split": [{"axis": "etp", "dim": 0}]},
                      {"match": "", "split": [{"axis": "tp", "dim": 0}]}])j",
      {{"dense", {4}}, {"e0", {2}}, {"e1", {2}}});
  MoveTo("tp=4,dp=2", 8);
  EXPECT_EQ(Arrays("dense"), (ByRank{{1}, {2}, {3}, {4}, {1}, {2}, {3}, {4}}));
  EXPECT_EQ(Arrays("e1"), (ByRank{{}, {}, {2001}, {2002}, {}, {}, {2001}, {2002}}));
}

TEST_F(FrameworkTest, OptimizerStateOfAnyNameSurvives) {
  Start(Split(R"({"axis": "dp", "dim": 0})"),
        {{"a.momentum_buffer", {2}}, {"b.exp_avg", {2}}, {"b.exp_avg_sq", {2}}, {"b.step", {}}});
  MoveTo("dp=2", 2);
  EXPECT_EQ(Arrays("b.step"), (ByRank{{3001}, {3001}}));
  MoveTo("dp=1", 1);
  EXPECT_THAT(StateOf(0), ElementsAre(Key("a.momentum_buffer"), Key("b.exp_avg"),
                                      Key("b.exp_avg_sq"), Key("b.step")));
}

}  // namespace
}  // namespace ptc
