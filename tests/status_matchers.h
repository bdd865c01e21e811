// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <string>
#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "ptc/status.h"

namespace ptc {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

MATCHER(IsOk, "is OK") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).ok();
}

// EXPECT_THAT(result, FailsWith(absl::StatusCode::kNotFound, "part of the message"));
MATCHER_P2(FailsWith, code, text, "") {
  *result_listener << StatusOf(arg);
  return StatusOf(arg).code() == code &&
         std::string(StatusOf(arg).message()).find(text) != std::string::npos;
}

}  // namespace ptc

#define ASSERT_OK(...) ASSERT_THAT((__VA_ARGS__), ::ptc::IsOk())
#define EXPECT_OK(...) EXPECT_THAT((__VA_ARGS__), ::ptc::IsOk())

#define ASSERT_OK_AND_ASSIGN(target, ...) \
  ASSERT_OK_AND_ASSIGN_AS(PTC_JOIN(ptc_result_, __LINE__), target, __VA_ARGS__)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSERT_OK_AND_ASSIGN_AS(result, target, ...) \
  auto result = (__VA_ARGS__);                       \
  ASSERT_TRUE(result.ok()) << result.status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
