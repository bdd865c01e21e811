// When a plan knows the new layout, for jobs that state their boxes or save odd values.

#include <algorithm>

#include "tests/ptc/fake_job.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

constexpr const char* kTpRules = R"j({"layers": {"pattern": "layers\\.(\\d)", "count": 2},
    "rules": [{"match": "weight", "split": [{"axis": "tp", "dim": 0}]}]})j";

// A job of two layers, whose ranks cut each weight as DTensors would.
class ExactnessTest : public testing::Test {
 protected:
  // Axes and dims, the outermost cut first.
  using Cuts = std::vector<std::pair<std::string, int>>;

  void Start(const std::string& spec, Cuts cuts, const std::string& mesh, Dims shape = {7, 3}) {
    cuts_ = std::move(cuts);
    shape_ = std::move(shape);
    job_ = FakeJob::Create(spec, mesh, OneDeviceEach(ParseMesh({}, mesh)->size())).value();
    Save();
  }

  // Returns whether the plan was exact. If so, it must have brought each rank just what it loads.
  bool MoveTo(const std::string& mesh) {
    const int ranks = ParseMesh({}, mesh)->size();
    const std::string devices = OneDeviceEach(ranks, next_node_ += 100);
    const Plan plan = job_->Rescale(mesh, devices).value();
    int64_t loaded_bytes = 0;
    for (int rank = 0; rank < ranks && plan.exact; ++rank) {
      for (const SavedArray& saved : ArraysOf(rank)) {
        EXPECT_EQ(job_->Load(rank, saved.array).value()->elements, saved.elements) << mesh;
        loaded_bytes += saved.elements.size();
      }
    }
    EXPECT_EQ(plan.network_bytes, plan.exact ? loaded_bytes : plan.state_bytes) << mesh;
    EXPECT_EQ(ToString(plan.ranks), devices);
    Save();
    return plan.exact;
  }

  std::optional<FakeJob> job_;
  bool reversed_ = false;

 private:
  void Save() {
    ASSERT_OK(job_->Save([&](int rank) { return ArraysOf(rank); }));
  }

  std::vector<SavedArray> ArraysOf(int rank) const {
    const Mesh& mesh = job_->mesh();
    Dims offset = {0, 0};
    Dims shape = shape_;
    for (const auto& [axis, dim] : cuts_) {
      const int size = mesh.AxisSize(axis);
      const int index = mesh.Coordinate(reversed_ ? mesh.size() - 1 - rank : rank, axis);
      const int64_t chunk = (shape[dim] + size - 1) / size;
      offset[dim] += index * chunk;
      shape[dim] = std::clamp<int64_t>(shape[dim] - index * chunk, 0, chunk);
    }
    std::vector<uint64_t> elements;
    elements.reserve(Volume(shape));
    for (int64_t index = 0; index < Volume(shape); ++index) {
      elements.push_back((offset[0] + index / shape[1]) * shape_[1] + offset[1] + index % shape[1]);
    }
    std::vector<SavedArray> arrays;
    for (int layer = 0; layer < 2; ++layer) {
      if (std::min(layer, mesh.AxisSize("pp") - 1) != mesh.Coordinate(rank, "pp")) continue;
      const std::string name = absl::StrCat("layers.", layer, ".weight");
      constexpr auto kStated = Array::Kind::kStated;
      arrays.push_back(
          {{name, DType::kU8, shape, kStated, shape_, {{offset, shape, {0, 0}}}}, elements});
      arrays.push_back({{name + ".step", DType::kU8, {}, kStated, {}, {{}}}, {42}});
    }
    return arrays;
  }

  Cuts cuts_;
  Dims shape_;
  int next_node_ = 0;
};

TEST_F(ExactnessTest, WithoutASpecOnlyAxesInUseArePredicted) {
  Start("", {{"tp", 1}, {"dp", 0}}, "dp=2");
  EXPECT_TRUE(MoveTo("dp=4"));
  EXPECT_TRUE(MoveTo("dp=5"));
  EXPECT_FALSE(MoveTo("tp=2"));
  EXPECT_TRUE(MoveTo("dp=1"));
  EXPECT_TRUE(MoveTo("dp=3,tp=4"));
  EXPECT_FALSE(MoveTo("pp=2,dp=2"));
  EXPECT_TRUE(MoveTo("pp=2,tp=3"));
  EXPECT_FALSE(MoveTo("pp=3"));
  EXPECT_TRUE(MoveTo("dp=2"));
}

TEST_F(ExactnessTest, ReplicationIsLearned) {
  Start("", {}, "dp=2");
  EXPECT_TRUE(MoveTo("dp=3"));
}

TEST_F(ExactnessTest, NestedCutsAreLearnedInEitherOrderButNotGuessed) {
  for (const Cuts& cuts : {Cuts{{"tp", 0}, {"dp", 0}}, Cuts{{"dp", 0}, {"tp", 0}}}) {
    Start("", cuts, "dp=2");
    EXPECT_FALSE(MoveTo("tp=2"));
    EXPECT_FALSE(MoveTo("dp=2,tp=2"));
    EXPECT_TRUE(MoveTo("dp=4"));
    EXPECT_TRUE(MoveTo("dp=3,tp=2"));
  }
}

TEST_F(ExactnessTest, ACutOfOneRowIsLearnedFromEmptyShards) {
  Start("", {{"dp", 0}}, "dp=2", {1, 6});
  EXPECT_TRUE(MoveTo("dp=3"));
}

TEST_F(ExactnessTest, ShardsWithTwoExplanationsPredictNothing) {
  // On this mesh, tp might as well have cut the single row that dp left.
  Start("", {{"dp", 0}, {"tp", 1}}, "dp=2,tp=2", {2, 1});
  EXPECT_FALSE(MoveTo("tp=2"));
  EXPECT_TRUE(MoveTo("tp=3"));
}

TEST_F(ExactnessTest, TpRulesAndLearnedFsdpAreExactThroughout) {
  Start(kTpRules, {{"tp", 0}, {"dp", 0}}, "dp=2");
  for (const char* mesh : {"tp=2,dp=2", "pp=2,tp=2", "dp=1", "pp=2,tp=2,dp=3", "cp=2"}) {
    EXPECT_TRUE(MoveTo(mesh)) << mesh;
  }
}

TEST_F(ExactnessTest, WhatTheRanksDoOverridesTheRule) {
  Start(kTpRules, {{"tp", 1}}, "tp=2");
  EXPECT_TRUE(MoveTo("dp=2"));
  EXPECT_TRUE(MoveTo("tp=3,pp=2"));
}

TEST_F(ExactnessTest, AnUnexplainedAxisStaysInexact) {
  reversed_ = true;
  Start(kTpRules, {{"dp", 0}}, "dp=2");
  EXPECT_FALSE(MoveTo("dp=3"));
  EXPECT_TRUE(MoveTo("pp=2"));
  EXPECT_FALSE(MoveTo("dp=2"));
}

TEST_F(ExactnessTest, ARuleThatDoesNotFitIsNotTrusted) {
  Start(R"({"rules": [{"match": "", "split": [{"axis": "tp", "dim": 5}]}]})", {{"dp", 0}}, "dp=2");
  EXPECT_TRUE(MoveTo("dp=3"));
  EXPECT_FALSE(MoveTo("tp=2"));
}

SavedArray Opaque(const std::string& name) {
  SavedArray saved = Bare(name, {1, 2, 3}, DType::kU8);
  saved.array.opaque = true;
  return saved;
}

TEST(OddValuesTest, SerialisedValuesFollowStagesAndAreNeverSplit) {
  for (const std::string spec : {"", kTpRules}) {
    ASSERT_OK_AND_ASSIGN(FakeJob job, FakeJob::Create(spec, "pp=2,tp=2", "a:0-1,b:0-1"));
    ASSERT_OK(job.Save([](int rank) {
      return std::vector{Opaque(absl::StrCat("layers.", rank / 2, ".weight.lr"))};
    }));
    ASSERT_OK_AND_ASSIGN(const Plan plan, job.Rescale("pp=2,tp=3", "c:0-2,d:0-2"));
    EXPECT_TRUE(plan.exact);
    EXPECT_EQ(plan.network_bytes, spec.empty() ? 12 : 6);
    EXPECT_EQ(job.Load(5).value().at("layers.1.weight.lr"), (Values{{3}, {1, 2, 3}}));
  }
}

TEST(OddValuesTest, ASerialisedValueSavedOffItsStageGoesEverywhere) {
  ASSERT_OK_AND_ASSIGN(FakeJob job, FakeJob::Create(kTpRules, "pp=2", "a:0,b:0"));
  ASSERT_OK(
      job.Save([](int) { return std::vector{Opaque("layers.0.lr"), Opaque("layers.7.lr")}; }));
  ASSERT_OK(job.Rescale("pp=2", "c:0,d:0"));
  EXPECT_EQ(job.Load(1).value().size(), 2);
}

TEST(OddValuesTest, ABufferThatTheFirstRankSavesGoesToEveryRank) {
  for (const int saver : {0, 1}) {
    SavedArray buffer = Bare("mean", {1, 2, 3});
    buffer.array.kind = Array::Kind::kStated;
    buffer.array.global_shape = {3};
    buffer.array.boxes = {{{0}, {3}, {0}}};
    ASSERT_OK_AND_ASSIGN(FakeJob job, FakeJob::Create("", "dp=2", "a:0,b:0"));
    ASSERT_OK(job.Save([&](int rank) { return std::vector(rank == saver ? 1 : 0, buffer); }));
    ASSERT_OK_AND_ASSIGN(const Plan plan, job.Rescale("dp=3", OneDeviceEach(3)));
    EXPECT_EQ(plan.exact, saver == 0);
    EXPECT_EQ(plan.network_bytes, plan.exact ? 36 : 12);
  }
}

TEST(OddValuesTest, PerRankValuesStayWithTheirNumberAndAreNeverLostByARescale) {
  const auto own_value = [](int rank) {
    SavedArray saved = Bare("rng", std::vector<uint64_t>(rank + 1, rank));
    saved.array.kind = Array::Kind::kPerRank;
    return std::vector{saved};
  };
  ASSERT_OK_AND_ASSIGN(FakeJob job, FakeJob::Create(kTpRules, "dp=3", "a:0,b:0,c:0"));
  ASSERT_OK(job.Save(own_value));
  ASSERT_OK_AND_ASSIGN(const Plan shrink, job.Rescale("dp=2", "b:0,a:0"));
  EXPECT_EQ(ToString(shrink.ranks), "a:0,b:0");
  EXPECT_EQ(shrink.network_bytes, 12);

  ASSERT_OK(job.Rescale("dp=4", OneDeviceEach(4)));
  EXPECT_EQ(job.Load(2, Bare("rng", {0, 0, 0}).array).value(), (Values{{3}, {2, 2, 2}}));
  EXPECT_EQ(job.Load(3, own_value(3)[0].array).value(), std::nullopt);
  EXPECT_THAT(job.Load(3).value(), testing::IsEmpty());
  EXPECT_THAT(job.Load(std::nullopt).value(), testing::IsEmpty());

  ASSERT_OK(job.Rescale("dp=1", "a:0"));
  ASSERT_OK(job.Save(own_value));
  EXPECT_EQ(job.manifest().tensors().size(), 1);
}

}  // namespace
}  // namespace ptc
