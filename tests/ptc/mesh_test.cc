// Meshes, device lists and dtypes, as users write them.

#include "ptc/dtype.h"
#include "ptc/layout/devices.h"
#include "ptc/layout/spec.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

auto Invalid(const char* text) { return FailsWith(absl::StatusCode::kInvalidArgument, text); }

TEST(MeshTest, RanksCountWithTpFastestWhateverTheWrittenOrder) {
  ASSERT_OK_AND_ASSIGN(const Mesh mesh, ParseMesh({}, "tp=4, ep=3,pp=2,dp=2"));
  EXPECT_EQ(mesh.ToString(), "pp=2,dp=2,ep=3,tp=4");
  EXPECT_EQ(mesh.size(), 48);
  const int rank = ((1 * 2 + 1) * 3 + 2) * 4 + 3;
  EXPECT_EQ(mesh.Coordinate(rank, "ep"), 2);
  EXPECT_EQ(mesh.Coordinate(rank, "tp"), 3);
  EXPECT_EQ(mesh.DataSize(), 6);
  EXPECT_EQ(mesh.DataRank(rank), 5);
}

TEST(MeshTest, SpecReordersAndAddsAxes) {
  ASSERT_OK_AND_ASSIGN(
      const Spec spec,
      ParseSpec(R"({"axis_order": ["dp", "fsdp", "pp", "tp"], "data_axes": ["dp", "fsdp"]})"));
  ASSERT_OK_AND_ASSIGN(const Mesh mesh, ParseMesh(spec, "pp=2,fsdp=3,dp=2,ep=2"));
  EXPECT_EQ(mesh.ToString(), "ep=2,dp=2,fsdp=3,pp=2");
  EXPECT_EQ(mesh.DataSize(), 6);
  EXPECT_EQ(mesh.DataRank(11), 5);
}

TEST(MeshTest, BadTextNamesTheCause) {
  EXPECT_THAT(ParseMesh({}, {}), Invalid("AXIS=SIZE"));
  EXPECT_THAT(ParseMesh({}, "xp=2"), Invalid("unknown axis 'xp'"));
  EXPECT_THAT(ParseMesh({}, "tp=2,tp=2"), Invalid("tp is given twice"));
  EXPECT_THAT(ParseMesh({}, "tp=0"), Invalid("size of tp"));
  EXPECT_THAT(ParseMesh({}, "tp=99999999999"), Invalid("size of tp"));
  EXPECT_THAT(ParseMesh({}, "tp=65536,dp=65536"), Invalid("more than 1048576 ranks"));
}

TEST(MeshTest, ChoosesTheSpecsMeshElseAnotherDpElseNamesNearCounts) {
  ASSERT_OK_AND_ASSIGN(const Spec spec,
                       ParseSpec(R"({"meshes": {"6": "tp=2,pp=3", "8": "tp=8"}})"));
  const Mesh current = *ParseMesh(spec, "tp=4,dp=3");
  EXPECT_EQ(ChooseMesh(spec, current, 8)->ToString(), "tp=8");
  EXPECT_EQ(ChooseMesh(spec, current, 16)->ToString(), "dp=4,tp=4");
  EXPECT_THAT(ChooseMesh(spec, current, 5), Invalid("counts that work are 4 and 6"));
  EXPECT_THAT(ChooseMesh(spec, current, 2), Invalid("count that works is 4"));
}

TEST(MeshTest, ExpertGridMustDivideAStage) {
  ASSERT_OK_AND_ASSIGN(
      const Spec spec,
      ParseSpec(R"({"expert_grid": [{"axis": "edp"}, {"axis": "experts", "size": 4}]})"));
  EXPECT_THAT(ParseMesh(spec, "pp=2,dp=6"), Invalid("expert_grid needs a multiple of 4"));
  EXPECT_THAT(ChooseMesh(spec, *ParseMesh(spec, "dp=4"), 6), Invalid("are 4 and 8"));
}

TEST(DevicesTest, ReadsAndWritesTheListedOrder) {
  ASSERT_OK_AND_ASSIGN(const auto devices, ParseDevices("b:2-3, a-1:0,a-1:1,b:0"));
  EXPECT_EQ(ToString(devices), "b:2-3,a-1:0-1,b:0");
  EXPECT_THAT(NodesOf(devices), testing::ElementsAre("b", "a-1"));
  EXPECT_EQ(ToString(*ParseDevices("none")), "none");
  EXPECT_THAT(CheckDevicesFit(*ParseMesh({}, "tp=4"), devices), Invalid("needs 4 devices, but 5"));
}

TEST(DevicesTest, BadTextNamesTheCause) {
  for (const char* text : {",", "n0", "n0:", "n0:3-1", "n0:-1", "n0:0-1-2", "n0:0-2147483647"}) {
    EXPECT_THAT(ParseDevices(text), Invalid("NODE:FIRST-LAST")) << text;
  }
  EXPECT_THAT(ParseDevices({}), Invalid("no devices"));
  EXPECT_THAT(ParseDevices("n0:0-3,n0:2"), Invalid("n0:2 is listed twice"));
  EXPECT_THAT(ParseDevices("../x:0"), Invalid("not a valid node name"));
}

TEST(DTypeTest, ReadsItsOwnNamesAndThoseOfFrameworks) {
  for (int number = 0; number <= static_cast<int>(DType::kU64); ++number) {
    const auto dtype = static_cast<DType>(number);
    EXPECT_EQ(*ParseDType(ToString(dtype)), dtype);
  }
  EXPECT_EQ(*ParseDType("float32"), DType::kF32);
  EXPECT_EQ(*ParseDType("torch.bfloat16"), DType::kBF16);
  EXPECT_EQ(*ParseDType("float8_e4m3fn"), DType::kF8E4M3);
  EXPECT_EQ(ElementBytes(DType::kC64), 8);
  EXPECT_THAT(ParseDType("F4"), Invalid("unknown dtype 'F4'"));
}

}  // namespace
}  // namespace ptc
