// Random specs and changes, against the element-by-element model. A failure prints its seed.

#include <algorithm>

#include "tests/ptc/element_model.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

constexpr int kShards = 10;
constexpr int kSeedsPerShard = 150;
constexpr int kChangesPerSeed = 2;

// Narrow dtypes cannot hold an element's number, so the value mixes all of its bits.
State ValuesOf(const model::Spec& spec, State numbers) {
  for (auto& [name, array] : numbers) {
    const int bits = 8 * ElementBytes(spec.DTypeOf(name));
    for (uint64_t& element : array.elements) element = element * 0x9e3779b97f4a7c15 >> (64 - bits);
  }
  return numbers;
}

model::Numbers NumbersIn(const State& state) {
  model::Numbers numbers;
  for (const auto& [name, array] : state)
    numbers.insert(array.elements.begin(), array.elements.end());
  numbers.erase(0);
  return numbers;
}

class RandomJob {
 public:
  explicit RandomJob(uint64_t seed)
      : random_(seed),
        spec_(random_.NewSpec()),
        mesh_(random_.NewMesh()),
        ranks_(random_.NewDevices(model::CountRanks(mesh_))) {}

  void Run() {
    ASSERT_OK_AND_ASSIGN(FakeJob job,
                         FakeJob::Create(spec_.ToJson(), model::ToString(mesh_), ToString(ranks_)));
    for (int change = 0; change < kChangesPerSeed && !lost_; ++change) {
      SCOPED_TRACE(spec_.ToJson() + "\n" + model::ToString(mesh_) + " on " + ToString(ranks_));
      ASSERT_OK(job.Save([&](int rank) {
        std::vector<SavedArray> arrays;
        for (const auto& [name, values] : ValuesOf(spec_, spec_.NumbersOf(mesh_, rank))) {
          arrays.push_back({{name, spec_.DTypeOf(name), values.shape}, values.elements});
        }
        return arrays;
      }));
      ASSERT_NO_FATAL_FAILURE(Change(job));
    }
  }

 private:
  void Change(FakeJob& job) {
    model::Change change{&spec_};
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      change.held[ranks_[rank].node].merge(NumbersIn(spec_.NumbersOf(mesh_, rank)));
    }
    model::Numbers saved;
    for (const auto& [node, own] : change.held) saved.insert(own.begin(), own.end());
    Origin origin{*ParseSpec(spec_.ToJson()), job.mesh(), ranks_};
    if (random_.OneIn(5)) {
      origin.lost_nodes = {ranks_[random_.Between(0, ranks_.size() - 1)].node};
      change.held.erase(origin.lost_nodes[0]);
      job.Lose(origin.lost_nodes[0]);
    }
    if (random_.OneIn(3)) spec_ = random_.NewRules(spec_);
    mesh_ = random_.NewMesh();
    const std::vector<Device> devices = random_.NewDevices(model::CountRanks(mesh_));
    const Placement placement = random_.OneIn(4) ? Placement::kFixed : Placement::kBest;
    SCOPED_TRACE(spec_.ToJson() + "\nto " + model::ToString(mesh_) + " on " + ToString(devices));

    ASSERT_OK(job.ChangeSpec(spec_.ToJson()));
    const Spec spec = *ParseSpec(spec_.ToJson());
    const auto offline =
        PlanOffline(origin, spec, {*ParseMesh(spec, model::ToString(mesh_)), devices, placement});
    const auto plan = job.Rescale(model::ToString(mesh_), ToString(devices), placement);
    model::Numbers surviving;
    for (const auto& [node, own] : change.held) surviving.insert(own.begin(), own.end());
    lost_ = surviving != saved;
    if (lost_) {
      ASSERT_THAT(plan, FailsWith(absl::StatusCode::kDataLoss, "no surviving copy of 't"));
      ASSERT_THAT(offline, FailsWith(absl::StatusCode::kDataLoss, "no surviving copy of 't"));
      return;
    }
    ASSERT_OK(plan);
    ASSERT_OK(offline);

    for (int rank = 0; rank < devices.size(); ++rank) {
      State numbers = spec_.NumbersOf(mesh_, rank);
      for (auto& [name, array] : numbers) {
        std::ranges::replace_if(
            array.elements, [&](uint64_t number) { return !saved.contains(number); }, 0);
      }
      ASSERT_OK_AND_ASSIGN(const State loaded, job.Load(rank));
      ASSERT_EQ(loaded, ValuesOf(spec_, numbers)) << "rank " << rank;
      change.wanted.push_back(NumbersIn(numbers));
    }
    // Padded rows that the new mesh has no place for. They must not stay behind on the old nodes.
    model::Numbers stranded = saved;
    const auto settle = [&](const model::Numbers& numbers) {
      for (const uint64_t number : numbers) stranded.erase(number);
    };
    for (const model::Numbers& wanted : change.wanted) settle(wanted);
    for (const std::string& node : NodesOf(devices)) settle(change.held[node]);
    const int64_t stranded_bytes = change.BytesOf(stranded);
    const int64_t listed_cost = change.Cost(devices);
    const int64_t least = placement == Placement::kBest ? change.LeastCost(devices) : listed_cost;
    for (const Plan& checked : {*plan, *offline}) {
      ASSERT_EQ(checked.network_bytes, least + stranded_bytes);
      ASSERT_EQ(checked.state_bytes, change.BytesOf(surviving));
      ASSERT_TRUE(checked.optimal || placement == Placement::kFixed);
      ASSERT_TRUE(least < listed_cost || checked.ranks == devices);
      ASSERT_TRUE(std::is_permutation(devices.begin(), devices.end(), checked.ranks.begin(),
                                      checked.ranks.end()));
      ASSERT_NO_FATAL_FAILURE(CheckCounts(change, checked, stranded_bytes));
    }
    ranks_ = plan->ranks;
  }

  static void CheckCounts(model::Change change, const Plan& plan, int64_t stranded_bytes) {
    ASSERT_TRUE(plan.exact);
    std::map<std::string, int64_t> missing = change.Missing(plan.ranks);
    int64_t extra_bytes = 0;
    for (const NodeTraffic& node : plan.nodes) {
      ASSERT_GE(node.receive_bytes, missing[node.name]);
      extra_bytes += node.receive_bytes - missing[node.name];
    }
    ASSERT_EQ(extra_bytes, stranded_bytes);
    int64_t full_reload_bytes = 0;
    for (const model::Numbers& wanted : change.wanted) full_reload_bytes += change.BytesOf(wanted);
    ASSERT_EQ(plan.full_reload_bytes, full_reload_bytes);
    change.held.clear();
    ASSERT_EQ(plan.kept_bytes + plan.network_bytes, change.Cost(plan.ranks) + stranded_bytes);
  }

  model::Generator random_;
  model::Spec spec_;
  model::Sizes mesh_;
  std::vector<Device> ranks_;
  bool lost_ = false;
};

class PropertyTest : public testing::TestWithParam<int> {};

TEST_P(PropertyTest, LayoutsPlansAndMovedBytesMatchTheModel) {
  for (int seed = GetParam() * kSeedsPerShard; seed < (GetParam() + 1) * kSeedsPerShard; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    ASSERT_NO_FATAL_FAILURE(RandomJob(seed).Run());
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, PropertyTest, testing::Range(0, kShards));

}  // namespace
}  // namespace ptc
