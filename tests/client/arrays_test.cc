// Copies that the daemon orders are checked before any is run.
#include "client/cpp/arrays.h"

#include <array>
#include <limits>

#include "tests/status_matchers.h"

namespace ptc::client {
namespace {

TEST(FillTargetsTest, ACopyOutsideItsMemoryChangesNothing) {
  const std::array<uint8_t, 6> block = {1, 2, 3, 4, 5, 6};
  std::array<uint8_t, 4> target = {};
  v1::worker::Loaded good;
  v1::worker::Copy& copy = *good.add_fills()->add_copies();
  copy.set_source_offset_bytes(1);
  copy.set_run_bytes(2);
  copy.add_counts(2);
  copy.add_source_strides_bytes(3);
  copy.add_target_strides_bytes(2);
  const auto fill = [&](const v1::worker::Loaded& loaded) {
    return FillTargets(loaded, {std::as_bytes(std::span(block))},
                       {{{}, std::as_writable_bytes(std::span(target))}}, nullptr);
  };

  const std::vector<void (*)(v1::worker::Copy&)> faults = {
      [](auto& bad) { bad.set_block(1); },
      [](auto& bad) { bad.set_source_offset_bytes(2); },
      [](auto& bad) { bad.set_target_offset_bytes(1); },
      [](auto& bad) { bad.set_target_offset_bytes(-1); },
      [](auto& bad) { bad.set_counts(0, std::numeric_limits<int64_t>::max()); },
      [](auto& bad) { bad.clear_target_strides_bytes(); },
  };
  for (const auto fault : faults) {
    v1::worker::Loaded loaded = good;
    fault(*loaded.mutable_fills(0)->add_copies() = copy);
    EXPECT_THAT(fill(loaded), FailsWith(absl::StatusCode::kInternal, "does not fit"));
    EXPECT_THAT(target, ::testing::Each(0));
  }
  EXPECT_OK(fill(good));
  EXPECT_THAT(target, ::testing::ElementsAre(2, 3, 5, 6));
}

}  // namespace
}  // namespace ptc::client
