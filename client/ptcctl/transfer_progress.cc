#include "client/ptcctl/transfer_progress.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "ptc/byte_size.h"

namespace ptc::ctl {
namespace {

constexpr int kWidth = 16;
constexpr absl::Duration kLinePeriod = absl::Seconds(5);
constexpr char kEraseLine[] = "\r\x1b[K";

}  // namespace

TransferProgress::TransferProgress(std::string label)
    : label_(std::move(label)), terminal_(isatty(STDERR_FILENO) != 0) {}

TransferProgress::~TransferProgress() {
  if (terminal_) absl::FPrintF(stderr, "%s", kEraseLine);
}

void TransferProgress::Show(int64_t done_bytes, int64_t total_bytes) {
  const Instant now = SteadyNow();
  if (total_bytes <= 0 || (!terminal_ && now < last_line_ + kLinePeriod)) return;
  last_line_ = now;
  const double done = std::clamp(1.0 * done_bytes / total_bytes, 0.0, 1.0);
  std::string text = absl::StrFormat("%.0f%% of %s", 100 * done, FormatBytes(total_bytes));
  if (done > 0) {
    const absl::Duration spent = now - start_;
    absl::StrAppendFormat(
        &text, ", %s/s, %s left",
        FormatBytes(static_cast<int64_t>(done_bytes / absl::ToDoubleSeconds(spent))),
        absl::FormatDuration(absl::Ceil(spent * (1 - done) / done, absl::Seconds(1))));
  }
  if (terminal_) {
    absl::FPrintF(stderr, "%s%s [%-*s] %s", kEraseLine, label_, kWidth,
                  std::string(static_cast<size_t>(done * kWidth), '#'), text);
  } else {
    absl::FPrintF(stderr, "%s: %s\n", label_, text);
  }
}

}  // namespace ptc::ctl
