// Placement beyond the reach of the element model, and the choice of sources.

#include "ptc/plan/planner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "ptc/layout/builtin_specs.h"
#include "ptc/plan/assignment.h"
#include "tests/ptc/fake_job.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

constexpr int64_t kGiB = 1 << 30;

std::string OneTensor(int64_t rows, int64_t columns, const char* axis = "tp") {
  return absl::StrFormat(R"({"rules": [{"match": "", "split": [{"axis": "%s", "dim": 0}]}],
      "tensors": [{"name": "w", "dtype": "U8", "shape": [%d, %d]}]})",
                         axis, rows, columns);
}

struct Change {
  std::string spec;
  std::string from_mesh;
  std::string from_devices;
  std::string mesh;
  std::string devices;
  Placement placement = Placement::kBest;
  LinkSpeeds speeds{kGiB};
  std::vector<std::string> lost;

  absl::StatusOr<Plan> Run() const {
    const Spec parsed = ParseSpec(spec).value();
    return PlanOffline(
        {parsed, ParseMesh(parsed, from_mesh).value(), ParseDevices(from_devices).value(), lost},
        parsed,
        {ParseMesh(parsed, mesh).value(), ParseDevices(devices).value(), placement, speeds});
  }
};

int64_t MostSent(const Plan& plan) {
  int64_t most = 0;
  for (const NodeTraffic& node : plan.nodes) most = std::max(most, node.send_bytes);
  return most;
}

// By dynamic programming over the sets of columns that the first rows take.
int64_t HighestGain(const Gains& gains) {
  const int size = gains.row_kinds.size();
  std::vector<int64_t> best(1 << size);
  for (unsigned taken = 1; taken < best.size(); ++taken) {
    for (int column = 0; column < size; ++column) {
      if ((taken >> column & 1) == 0) continue;
      best[taken] = std::max(
          best[taken], best[taken ^ 1U << column] + gains.At(std::popcount(taken) - 1, column));
    }
  }
  return best.back();
}

TEST(AssignmentTest, FindsTheHighestGainOnRandomMatrices) {
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937_64 random(seed);
    const int size = 1 + random() % 10;
    const int kinds = 1 + random() % size;
    const uint64_t range = seed % 2 == 0 ? 4 : uint64_t{1} << 57;
    Gains gains;
    for (int index = 0; index < size; ++index) {
      gains.row_kinds.push_back(random() % kinds);
      gains.column_kinds.push_back(random() % kinds);
      gains.of_kinds[{random() % kinds, random() % kinds}] = random() % range;
      for (int count = random() % 4; count > 0; --count) {
        gains.of_pairs[{index, random() % size}] = random() % range;
      }
    }
    const std::vector<int> columns = Assign(gains);
    int64_t total = 0;
    for (int row = 0; row < size; ++row) {
      if (columns[row] < 0) continue;
      ASSERT_EQ(std::count(columns.begin(), columns.end(), columns[row]), 1) << "seed " << seed;
      total += gains.At(row, columns[row]);
    }
    ASSERT_EQ(total, HighestGain(gains)) << "seed " << seed;
  }
}

TEST(PlannerTest, ShuffledNodesOfALargeJobFindTheirPlacesAgain) {
  std::vector<Device> devices = ParseDevices(OneDeviceEach(512)).value();
  std::shuffle(devices.begin(), devices.end(), std::mt19937(devices.size()));
  for (const char* shard : {"none", "fsdp", "megatron"}) {
    const Change change{BuiltinSpec(absl::StrCat("llama,layers=4,shard=", shard)).value(),
                        "pp=4,dp=64,tp=2", OneDeviceEach(512), "pp=4,dp=64,tp=2",
                        ToString(devices)};
    ASSERT_OK_AND_ASSIGN(const Plan plan, change.Run());
    EXPECT_EQ(plan.network_bytes, 0) << shard;
    EXPECT_TRUE(plan.optimal);
  }
}

TEST(PlannerTest, ManyUnequalNodesAreNoWorseThanListedAndNotCalledOptimal) {
  for (int seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::string> nodes;
    int ranks = 0;
    for (int node = 0; node < 14; ++node) {
      const int size = node < 2 ? node + 1 : 1 + random() % 3;
      nodes.push_back(absl::StrFormat("n%d:0-%d,", node, size - 1));
      ranks += size;
    }
    const std::string before = std::accumulate(nodes.begin(), nodes.end(), std::string());
    std::shuffle(nodes.begin(), nodes.end(), random);
    const std::string after = std::accumulate(nodes.begin(), nodes.end(), std::string());
    Change change{OneTensor(1000, 8), absl::StrCat("tp=", ranks + 1), before + "old:0",
                  absl::StrCat("tp=", ranks + 2), after + "new:0-1"};
    ASSERT_OK_AND_ASSIGN(const Plan best, change.Run());
    change.placement = Placement::kFixed;
    EXPECT_LT(best.network_bytes, change.Run()->network_bytes) << "seed " << seed;
    EXPECT_FALSE(best.optimal);
    const std::vector<Device> listed = ParseDevices(change.devices).value();
    EXPECT_THAT(best.ranks, testing::UnorderedElementsAreArray(listed));
  }
}

TEST(PlannerTest, BestGivesEachNodeOneRunAndFixedKeepsTheList) {
  Change change{OneTensor(8, 1), "tp=2", "a:0,b:0", "tp=4", "b:1,a:0,b:0,a:1"};
  EXPECT_EQ(ToString(change.Run()->ranks), "a:0-1,b:1,b:0");
  change.placement = Placement::kFixed;
  EXPECT_EQ(ToString(change.Run()->ranks), change.devices);
}

TEST(PlannerTest, FanOutCostsAboutOneTransfer) {
  const Change change{OneTensor(8 * kGiB, 1), "dp=1", "n0:0", "dp=33", OneDeviceEach(33)};
  ASSERT_OK_AND_ASSIGN(const Plan plan, change.Run());
  EXPECT_EQ(plan.network_bytes, 32 * 8 * kGiB);
  EXPECT_LE(MostSent(plan), 1.05 * 8 * kGiB);
  EXPECT_DOUBLE_EQ(*plan.lower_bound_seconds, 8);
}

TEST(PlannerTest, ReplicasShareTheSendingInProportionToTheirSpeed) {
  Change change{OneTensor(kGiB, 4), "dp=2", "a:0,b:0", "dp=1", "c:0"};
  change.speeds.by_node = {{"b", 3 * kGiB}, {"c", 100 * kGiB}};
  ASSERT_OK_AND_ASSIGN(const Plan plan, change.Run());
  EXPECT_NEAR(plan.nodes[0].send_bytes, kGiB, 0.07 * kGiB);
  EXPECT_NEAR(*plan.lower_bound_seconds, 1, 1e-9);
  EXPECT_NEAR(*plan.predicted_seconds, 1, 0.07);
}

TEST(PlannerTest, RelaysAreExecutableAndUsedOnlyWhereTheySaveTime) {
  std::vector<uint64_t> elements(50'000);
  std::iota(elements.begin(), elements.end(), 0);
  for (const int holders : {1, 3}) {
    ASSERT_OK_AND_ASSIGN(FakeJob job,
                         FakeJob::Create("", absl::StrCat("dp=", holders), OneDeviceEach(holders)));
    ASSERT_OK(job.Save([&](int) { return std::vector{Bare("w", elements)}; }));
    ASSERT_OK_AND_ASSIGN(const Plan plan, job.Rescale("dp=3", OneDeviceEach(3, holders)));
    EXPECT_LE(MostSent(plan), 1.05 * plan.state_bytes);
    EXPECT_EQ(std::any_of(plan.transfers.begin(), plan.transfers.end(),
                          [](const Transfer& transfer) { return transfer.relayed; }),
              holders == 1);
    EXPECT_EQ(job.Load(2).value().at("w").elements, elements);
  }
}

TEST(PlannerTest, PredictedTimeIsCloseToTheLowerBoundOnRandomChanges) {
  const std::array specs = {BuiltinSpec("gpt2,layers=4").value(),
                            BuiltinSpec("gpt2,layers=4,shard=zero1").value()};
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    Change change{specs[seed % 2]};
    for (auto [mesh, devices] :
         {std::pair{&change.from_mesh, &change.from_devices}, {&change.mesh, &change.devices}}) {
      const std::array sizes = {1 + random() % 3, 1 + random() % 6, 1 + random() % 2};
      *mesh = absl::StrFormat("pp=%d,dp=%d,tp=%d", sizes[0], sizes[1], sizes[2]);
      *devices = OneDeviceEach(sizes[0] * sizes[1] * sizes[2], random() % 4);
    }
    for (int node = 0; node < 40 && seed % 3 == 0; ++node) {
      change.speeds.by_node[absl::StrCat("n", node)] = (1 + random() % 10) * kGiB;
    }
    ASSERT_OK_AND_ASSIGN(const Plan plan, change.Run());
    EXPECT_GE(*plan.predicted_seconds, *plan.lower_bound_seconds * (1 - 1e-9)) << "seed " << seed;
    EXPECT_LE(*plan.predicted_seconds, *plan.lower_bound_seconds * 1.1) << "seed " << seed;
  }
}

TEST(PlannerTest, LostStateIsNamedWithItsRanges) {
  Change change{OneTensor(8, 2), "tp=4", OneDeviceEach(4), "tp=1", "n0:0"};
  change.lost = {"n1", "n3"};
  EXPECT_THAT(change.Run(), FailsWith(absl::StatusCode::kDataLoss,
                                      "no surviving copy of 'w' [2:4, 0:2], [6:8, 0:2]"));
}

TEST(PlannerTest, CountsThatWouldOverflowAreRefused) {
  const Change change{OneTensor(1 << 23, 1 << 23), "dp=1", "a:0", "dp=65536", "a:0-65535"};
  EXPECT_THAT(change.Run(), FailsWith(absl::StatusCode::kInvalidArgument, "more than 2 EiB"));
}

TEST(PlannerTest, ASlowNodeSendsOnlyWhatNoOtherHas) {
  const Spec spec = ParseSpec(OneTensor(8, 1)).value();
  const Mesh one = ParseMesh(spec, "tp=1").value();
  const Part part = LayOutSave(spec, one, 0, {{"w", DType::kU8, {8, 1}}}, nullptr).value();
  const Manifest manifest = Manifest::Build(spec, one, {&part}, nullptr).value();
  Target target{one, ParseDevices("c:0").value()};
  target.slow_nodes = {"a"};
  const auto rows = [](int64_t begin, int64_t end) { return Region{0, {{begin, end}, {0, 1}}}; };
  ASSERT_OK_AND_ASSIGN(
      const Plan plan,
      PlanRescale(spec, manifest, {{"a", {rows(0, 8)}}, {"b", {rows(1, 8)}}}, target));
  EXPECT_EQ(plan.network_bytes, 8);
  EXPECT_EQ(std::ranges::find(plan.nodes, "a", &NodeTraffic::name)->send_bytes, 1);
}

TEST(PlannerTest, SpareCopiesAreUsedAndImpossibleHoldingsRefused) {
  const Spec spec = ParseSpec(OneTensor(8, 1)).value();
  const Mesh one = ParseMesh(spec, "tp=1").value();
  const Part part = LayOutSave(spec, one, 0, {{"w", DType::kU8, {8, 1}}}, nullptr).value();
  const Manifest manifest = Manifest::Build(spec, one, {&part}, nullptr).value();
  const Target target{ParseMesh(spec, "tp=2").value(), ParseDevices("b:0,a:0").value()};
  const auto rows = [](int64_t begin, int64_t end) { return Region{0, {{begin, end}, {0, 1}}}; };
  ASSERT_OK_AND_ASSIGN(
      const Plan plan,
      PlanRescale(spec, manifest, {{"a", {rows(0, 8)}}, {"b", {rows(4, 6), rows(5, 7)}}}, target));
  EXPECT_EQ(ToString(plan.ranks), "a:0,b:0");
  ASSERT_EQ(plan.transfers.size(), 1);
  EXPECT_EQ(plan.transfers[0].region, rows(7, 8));
  EXPECT_THAT(PlanRescale(spec, manifest, {{"a", {rows(0, 9)}}}, target),
              FailsWith(absl::StatusCode::kInvalidArgument, "node a claims [0:9, 0:1]"));
}

}  // namespace
}  // namespace ptc
