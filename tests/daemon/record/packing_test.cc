#include "daemon/record/packing.h"

#include "absl/strings/str_cat.h"
#include "daemon/record/job_edit.h"
#include "daemon/record/queries.h"
#include "daemon/record/retention.h"
#include "tests/status_matchers.h"

namespace ptc {
namespace {

std::vector<Device> DevicesOn(int first_node, int nodes) {
  std::vector<Device> devices;
  for (int node = first_node; node < first_node + nodes; ++node) {
    for (int index = 0; index < 8; ++index) {
      devices.push_back({absl::StrCat("ip-10-0-", node, ".eu-west-1.internal"), index});
    }
  }
  return devices;
}

// With two snapshots, a pin, and a rescale that is about to move.
v1::JobRecord BusyJob(int nodes) {
  JobEdit edit(JobEdit::Create({.name = "job", .uid = "uid", .ranks = DevicesOn(0, nodes)}));
  v1::PinRecord pin;
  v1::SnapshotRecord& snapshot = *pin.mutable_snapshot();
  snapshot.set_generation(1);
  for (const std::string& node : RankNodes(edit.record())) snapshot.add_holders(node);
  for (int step = 1; step <= 2 * kCommittedSteps; ++step) {
    snapshot.set_step(step);
    EXPECT_OK(edit.CommitSnapshot(snapshot));
  }
  EXPECT_OK(edit.AddPin(pin));
  v1::RescaleRequest request;
  request.set_devices(ToString(DevicesOn(1, nodes)));
  EXPECT_OK(edit.BeginRescale(request));
  EXPECT_OK(edit.SettlePlacement(1, DevicesOn(1, nodes)));
  return edit.record();
}

absl::Status UnpackFrom(v1::JobRecord& job, const TextLists& lists) {
  const auto find = [&](const std::string& hash) -> absl::StatusOr<TextLists::mapped_type> {
    if (!lists.contains(hash)) return absl::NotFoundError("no such list");
    return lists.at(hash);
  };
  return Unpack(job, find).status();
}

TEST(PackingTest, TheStoredRecordDoesNotGrowWithTheNodes) {
  v1::JobRecord few = BusyJob(8);
  v1::JobRecord many = BusyJob(2000);
  const std::string whole = many.SerializeAsString();
  Pack(few);
  const TextLists lists = Pack(many);
  EXPECT_EQ(many.ByteSizeLong(), few.ByteSizeLong());
  // The old devices, the new ones and the holders, each once.
  EXPECT_EQ(lists.size(), 3);
  ASSERT_OK(UnpackFrom(many, lists));
  EXPECT_EQ(many.SerializeAsString(), whole);
}

TEST(PackingTest, ASmallJobStaysWhole) {
  v1::JobRecord job = BusyJob(2);
  job.mutable_generation()->set_recovery(std::string(1000, 'x'));
  const std::string whole = job.SerializeAsString();
  EXPECT_TRUE(Pack(job).empty());
  EXPECT_EQ(job.SerializeAsString(), whole);
}

TEST(PackingTest, AUsersTextThatLooksLikeAHashComesBack) {
  v1::JobRecord job = BusyJob(8);
  const std::string text("\0xyz", 4);
  job.mutable_rescale()->mutable_request()->set_request_id(text);
  const TextLists lists = Pack(job);
  ASSERT_OK(UnpackFrom(job, lists));
  EXPECT_EQ(job.rescale().request().request_id(), text);
}

TEST(PackingTest, AMissingListIsAnError) {
  v1::JobRecord job = BusyJob(8);
  Pack(job);
  EXPECT_THAT(UnpackFrom(job, {}), FailsWith(absl::StatusCode::kNotFound, "no such list"));
}

}  // namespace
}  // namespace ptc
