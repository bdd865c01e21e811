#include "daemon/transport/flow_meter.h"

namespace ptc {

void FlowMeter::Clear() {
  MutexLock lock(&mutex_);
  flows_.clear();
}

void FlowMeter::Expect(const std::string& source, int64_t size_bytes) {
  MutexLock lock(&mutex_);
  flows_[source].expected_bytes += size_bytes;
}

void FlowMeter::Begin(const std::string& source) {
  MutexLock lock(&mutex_);
  Flow& flow = flows_[source];
  if (flow.pulls++ == 0) flow.busy_since = Now();
}

void FlowMeter::End(const std::string& source, int64_t moved_bytes) {
  MutexLock lock(&mutex_);
  Flow& flow = flows_[source];
  flow.moved_bytes += moved_bytes;
  if (--flow.pulls == 0) flow.busy += Now() - flow.busy_since;
}

void FlowMeter::Describe(v1::PrefetchReply& reply) const {
  MutexLock lock(&mutex_);
  for (const auto& [source, flow] : flows_) {
    absl::Duration busy = flow.busy;
    if (flow.pulls > 0) busy += Now() - flow.busy_since;
    v1::PrefetchReply::Flow& out = *reply.add_flows();
    out.set_source(source);
    out.set_moved_bytes(flow.moved_bytes);
    out.set_remaining_bytes(flow.expected_bytes - flow.moved_bytes);
    out.set_busy_seconds(absl::ToDoubleSeconds(busy));
  }
}

}  // namespace ptc
