#include "client/ptcctl/plan_output.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/plan_message.h"
#include "ptc/layout/devices.h"

namespace ptc::ctl {
namespace {

// Of nodes and of links.
constexpr size_t kShownRows = 10;

std::string BusiestNodes(const v1::Plan& plan) {
  std::vector<std::pair<int64_t, int>> order;
  for (const v1::NodeTraffic& node : plan.nodes()) {
    order.emplace_back(-std::max(node.send_bytes(), node.receive_bytes()), order.size());
  }
  std::sort(order.begin(), order.end());
  order.resize(std::min(order.size(), kShownRows));
  Table table = {
      {order.size() < plan.nodes_size() ? "BUSIEST NODES" : "NODE", "SENDS", "RECEIVES"}};
  for (const auto& [bytes, index] : order) {
    const v1::NodeTraffic& node = plan.nodes(index);
    table.push_back(
        {node.name(), FormatBytes(node.send_bytes()), FormatBytes(node.receive_bytes())});
  }
  return order.empty() ? "" : "\n" + Format(table);
}

// The text has `facts` in its summary, and `links` after the nodes.
Output Describe(const v1::Plan& plan, const Table& facts, const std::string& links) {
  const Output ranks = DescribeRanks(plan.ranks());
  Json nodes = Json::array();
  for (const v1::NodeTraffic& node : plan.nodes()) {
    nodes.push_back({{"name", node.name()},
                     {"send_bytes", node.send_bytes()},
                     {"receive_bytes", node.receive_bytes()}});
  }
  Output output;
  output.json = {
      {"ranks", ranks.json},
      {"exact", plan.exact()},
      {"optimal", plan.optimal()},
      {"network_bytes", ValueOrNull(plan.has_network_bytes(), plan.network_bytes())},
      {"full_reload_bytes", ValueOrNull(plan.has_full_reload_bytes(), plan.full_reload_bytes())},
      {"state_bytes", plan.state_bytes()},
      {"nodes", nodes},
  };

  Table summary = {{"State:", FormatBytes(plan.state_bytes())}};
  if (plan.has_full_reload_bytes()) {
    summary.push_back({"A full reload:", FormatBytes(plan.full_reload_bytes())});
  }
  summary.push_back({"Between nodes:", plan.has_network_bytes()
                                           ? FormatBytes(plan.network_bytes())
                                           : "not known; the spec does not give the new layout"});
  if (plan.exact()) {
    summary.push_back({"Placement:", plan.optimal() ? "optimal" : "not proven optimal"});
  }
  summary.insert(summary.end(), facts.begin(), facts.end());
  output.text = Format(summary) + BusiestNodes(plan) + links;
  if (!ranks.text.empty()) output.text += "\n" + ranks.text;
  return output;
}

}  // namespace

Output DescribeRanks(const google::protobuf::RepeatedPtrField<v1::Rank>& ranks) {
  Output output{.json = Json::array()};
  Table table = {{"RANKS", "DEVICES"}};
  std::vector<Device> run;
  for (int i = 0; i < ranks.size(); ++i) {
    const v1::Rank& rank = ranks[i];
    output.json.push_back(
        {{"rank", rank.rank()}, {"node", rank.node()}, {"device", rank.device()}});
    run.push_back({rank.node(), rank.device()});
    if (i + 1 < ranks.size() && ranks[i + 1].node() == rank.node()) continue;
    const std::string from = run.size() > 1 ? absl::StrCat(rank.rank() + 1 - run.size(), "-") : "";
    table.push_back({absl::StrCat(from, rank.rank()), ToString(run)});
    run.clear();
  }
  if (!ranks.empty()) output.text = Format(table);
  return output;
}

Output DescribePlan(const v1::Plan& plan) { return Describe(plan, {}, ""); }

Output DescribePlan(const Plan& plan, const Target& target) {
  Table facts = {{"Kept in place:", FormatBytes(plan.kept_bytes)}};
  if (plan.predicted_seconds) {
    facts.push_back({"Time:", absl::StrFormat("%.3g s predicted, %.3g s at the least",
                                              *plan.predicted_seconds, *plan.lower_bound_seconds)});
  }
  facts.push_back({"New mesh:", target.mesh.ToString()});
  Json links = Json::array();
  Table busiest = {{"BUSIEST LINKS", "BYTES"}};
  for (const Link& link : absl::MakeConstSpan(plan.links).subspan(0, kShownRows)) {
    const std::string& source = plan.nodes[link.source].name;
    const std::string& receiver = plan.nodes[link.receiver].name;
    links.push_back({{"source", source}, {"receiver", receiver}, {"bytes", link.bytes}});
    busiest.push_back({absl::StrCat(source, " -> ", receiver), FormatBytes(link.bytes)});
  }
  Output output = Describe(ToProto(plan), facts, plan.links.empty() ? "" : "\n" + Format(busiest));
  const bool timed = plan.predicted_seconds.has_value();
  output.json.update({
      {"mesh", target.mesh.ToString()},
      {"kept_bytes", plan.kept_bytes},
      {"predicted_seconds", ValueOrNull(timed, plan.predicted_seconds.value_or(0))},
      {"lower_bound_seconds", ValueOrNull(timed, plan.lower_bound_seconds.value_or(0))},
      {"busiest_links", links},
  });
  return output;
}

}  // namespace ptc::ctl
