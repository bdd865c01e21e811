#include "client/cpp/environment.h"

#include <cstdlib>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "proto/default_dir.h"
#include "ptc/status.h"

namespace ptc::client {
namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

template <typename Number>
absl::Status DefaultFrom(const char* name, std::optional<Number>& value) {
  const std::string text = Variable(name);
  if (value || text.empty()) return absl::OkStatus();
  if (absl::SimpleAtoi(text, &value.emplace()) && *value >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is '%s', which is not a whole number from 0 up", name, text));
}

}  // namespace

absl::StatusOr<AttachOptions> WithDefaults(AttachOptions options) {
  if (options.job.empty()) options.job = Variable("PTC_JOB");
  if (options.job.empty()) return absl::InvalidArgumentError("name the job, or set PTC_JOB");

  if (options.read_only) {
    if (options.rank) return absl::InvalidArgumentError("a read-only attachment takes no rank");
  } else {
    PTC_RETURN_IF_ERROR(DefaultFrom("RANK", options.rank));
    PTC_RETURN_IF_ERROR(DefaultFrom("PTC_GENERATION", options.generation));
    if (!options.rank) return absl::InvalidArgumentError("give a rank, set RANK, or be read-only");
  }

  if (options.endpoint.empty()) options.endpoint = Variable("PTC_ENDPOINT");
  if (options.endpoint.empty()) {
    options.endpoint = "unix:" + DefaultSocket().string();
  }
  if (!options.endpoint.starts_with("unix:")) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a worker needs its own node's daemon, as unix:PATH, and not '%s'", options.endpoint));
  }

  if (!options.on_warning) {
    options.on_warning = [](const std::string& text) { std::cerr << "ptc: " + text + "\n"; };
  }
  return options;
}

}  // namespace ptc::client
