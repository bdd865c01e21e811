#include "proto/grpc_log.h"

#ifdef PTC_GRPC_LOGS_WITH_ABSL
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#else
#include "grpc/support/log.h"
#endif

namespace ptc {

void RedirectGrpcLog(void (*sink)(std::string_view line)) {
  static const auto target = sink;
#ifdef PTC_GRPC_LOGS_WITH_ABSL
  struct Forwarder : absl::LogSink {
    void Send(const absl::LogEntry& entry) override { target(entry.text_message()); }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  // Never destroyed, since gRPC's threads outlive main.
  absl::AddLogSink(new Forwarder);
#else
  gpr_set_log_function([](gpr_log_func_args* line) { target(line->message); });
#endif
}

}  // namespace ptc
