#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/node/job_table.h"

namespace ptc {

// Serves /metrics to Prometheus. A scrape gives what this node knows already, so it works
// while the catalog is away. At most once a minute it has the catalog checked for later scrapes.
class MetricsServer {
 public:
  // `jobs` outlives it.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& listen,
                                                              JobTable& jobs);
  ~MetricsServer();

  int port() const;

 private:
  struct State;
  explicit MetricsServer(std::unique_ptr<State> state);

  const std::unique_ptr<State> state_;
};

}  // namespace ptc
