#include "daemon/coordinator/slow_source.h"

#include "ptc/layout/spec.h"
#include "ptc/manifest/part.h"
#include "tests/status_matchers.h"
#include <gtest/gtest.h>

namespace ptc {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kStateBytes = 1024 * kMiB;

// Node "c" pulls all of the state from "a". Node "b" has it too.
class SlowSourceTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(const Spec spec, ParseSpec("{}"));
    ASSERT_OK_AND_ASSIGN(const Mesh mesh, ParseMesh(spec, "dp=1"));
    ASSERT_OK_AND_ASSIGN(const Part part,
                         LayOutSave(spec, mesh, 0, {{"w", DType::kU8, {kStateBytes}}}, nullptr));
    ASSERT_OK_AND_ASSIGN(Manifest manifest, Manifest::Build(spec, mesh, {&part}, nullptr));
    const Region whole{0, {{0, kStateBytes}}};
    planned.manifest = std::make_shared<Manifest>(std::move(manifest));
    planned.holdings = {{"a", {whole}}, {"b", {whole}}};
    planned.plan.nodes = {{"a"}, {"b"}, {"c"}};
    planned.plan.transfers = {{.source = 0, .receiver = 2, .region = whole}};
  }

  std::optional<SlowSourceDetector::Suspicion> AfterFourSeconds(
      int64_t moved_bytes, const std::set<std::string>& known_slow = {}) {
    Flows flows;
    v1::PrefetchReply::Flow& flow = flows[{"a", "c"}];
    flow.set_moved_bytes(moved_bytes);
    flow.set_remaining_bytes(kStateBytes - moved_bytes);
    flow.set_busy_seconds(4);
    return SlowSourceDetector(planned, known_slow).Observe(flows, absl::Seconds(4));
  }

  RescalePlan planned;
};

TEST_F(SlowSourceTest, AnotherHolderMustShowThatItIsMuchFaster) {
  const auto suspicion = AfterFourSeconds(40 * kMiB);
  ASSERT_TRUE(suspicion.has_value());
  EXPECT_EQ(suspicion->source, "a");
  EXPECT_EQ(suspicion->receiver, "c");
  EXPECT_EQ(suspicion->test.source(), "b");
  EXPECT_GE(suspicion->test.bytes_per_second(), kBetterSourceFactor * 10 * kMiB);
}

TEST_F(SlowSourceTest, ASourceThatIsNearlyDoneIsKept) {
  EXPECT_FALSE(AfterFourSeconds(kStateBytes / 2).has_value());
}

TEST_F(SlowSourceTest, ASourceWithNoReplacementIsKept) {
  EXPECT_FALSE(AfterFourSeconds(40 * kMiB, /*known_slow=*/{"b"}).has_value());
  planned.holdings.pop_back();
  EXPECT_FALSE(AfterFourSeconds(40 * kMiB).has_value());
}

}  // namespace
}  // namespace ptc
