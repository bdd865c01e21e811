// Passing errors up.
#pragma once

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define PTC_RETURN_IF_ERROR(expression)                                              \
  do {                                                                               \
    if (absl::Status ptc_status = (expression); !ptc_status.ok()) return ptc_status; \
  } while (false)

// PTC_ASSIGN_OR_RETURN(const Mesh mesh, ParseMesh(text));
#define PTC_ASSIGN_OR_RETURN(target, ...) \
  PTC_ASSIGN_OR_RETURN_AS(PTC_JOIN(ptc_result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define PTC_ASSIGN_OR_RETURN_AS(result, target, ...)   \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define PTC_JOIN(a, b) PTC_JOIN_EXPANDED(a, b)
#define PTC_JOIN_EXPANDED(a, b) a##b

namespace ptc {

// The same code, with the message "CONTEXT: MESSAGE". An OK status stays as it is.
inline absl::Status WithContext(const absl::Status& status, const std::string& context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

}  // namespace ptc
