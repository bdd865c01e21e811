// Adds one to a saved counter, and prints it.
#include <iostream>

#include "client/cpp/job.h"
#include "ptc/status.h"

namespace {

absl::Status Count() {
  PTC_ASSIGN_OR_RETURN(auto job, ptc::client::Job::Attach({}));
  const ptc::client::Array array{.name = "count", .dtype = ptc::DType::kI32, .shape = {1}};
  int32_t count = 40;
  const std::span values(&count, 1);
  PTC_ASSIGN_OR_RETURN(const auto loaded, job.Load({{array, std::as_writable_bytes(values)}}));
  std::cout << ++count << '\n';
  const int64_t step = loaded.step.value_or(0) + 1;
  PTC_RETURN_IF_ERROR(job.Save(step, {{array, std::as_bytes(values)}}));
  return job.Wait(step);
}

}  // namespace

int main() {
  const absl::Status status = Count();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
