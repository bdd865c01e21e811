#pragma once

#include <cstdint>
#include <string>

#include "ptc/instant.h"

namespace ptc::ctl {

// Shows on standard error how far a transfer has got, its rate and the time left: on a terminal as
// a bar that erases itself at the end, otherwise as a line every few seconds.
class TransferProgress {
 public:
  // `label` is such as "Importing".
  explicit TransferProgress(std::string label);
  ~TransferProgress();

  void Show(int64_t done_bytes, int64_t total_bytes);

 private:
  const std::string label_;
  const bool terminal_;
  const Instant start_ = SteadyNow();
  Instant last_line_ = start_;
};

}  // namespace ptc::ctl
