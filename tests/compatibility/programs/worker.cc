// The twin of worker.py, for the first release's client library or any later.
#include <fstream>
#include <iostream>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cpp/job.h"
#include "ptc/status.h"

namespace {

constexpr int64_t kCounters = 12;

std::vector<std::string> FirstSamples(const ptc::client::Membership& self, int64_t step) {
  std::ifstream part(absl::StrFormat("%s/%s/data/lines/gen-%d/dp-%d/step-%08d.txt", self.mount,
                                     self.job, self.generation, self.data_rank, step));
  std::vector<std::string> samples(kCounters / self.data_size);
  for (std::string& sample : samples) part >> sample;
  return samples;
}

absl::Status Work() {
  PTC_ASSIGN_OR_RETURN(auto job, ptc::client::Job::Attach({}));
  const ptc::client::Membership self = job.membership();
  const int64_t size = kCounters / self.data_size;
  const int64_t first = size * self.data_rank;
  std::vector<int64_t> counters(size);
  const ptc::client::Array array{.name = "counters",
                                 .dtype = ptc::DType::kI64,
                                 .shape = {size},
                                 .kind = ptc::client::Array::Kind::kStated,
                                 .global_shape = {kCounters},
                                 .boxes = {{{first}, {size}, {0}}}};
  const std::span values(counters);
  PTC_ASSIGN_OR_RETURN(const auto loaded, job.Load({{array, std::as_writable_bytes(values)}}));
  int64_t step = loaded.step.value_or(0);
  std::cout << absl::StrFormat("start %d rank %d counters %s samples %s\n", step, self.data_rank,
                               absl::StrJoin(counters, " "),
                               absl::StrJoin(FirstSamples(self, step), " "))
            << std::flush;

  while (!loaded.step || step < *loaded.step + 3) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ++step;
    for (int64_t index = 0; index < size; ++index) counters[index] += first + index;
    PTC_ASSIGN_OR_RETURN(const bool stop, job.ShouldStop(step));
    PTC_RETURN_IF_ERROR(job.Save(step, {{array, std::as_bytes(values)}}));
    if (!stop) continue;
    PTC_ASSIGN_OR_RETURN(const bool left, job.Leave());
    if (left) return absl::OkStatus();
  }
  return job.Wait(step);
}

}  // namespace

int main() {
  const absl::Status status = Work();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
