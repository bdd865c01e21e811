#include "client/ptcctl/plan_output.h"

#include "absl/strings/str_cat.h"
#include "ptc/devices.h"

namespace ptc::ctl {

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

Output DescribePlan(const v1::Plan& plan) {
  const Output ranks = DescribeRanks(plan.ranks());
  Json nodes = Json::array();
  Table traffic = {{"NODE", "SENDS", "RECEIVES"}};
  for (const v1::NodeTraffic& node : plan.nodes()) {
    nodes.push_back({{"name", node.name()},
                     {"send_bytes", node.send_bytes()},
                     {"receive_bytes", node.receive_bytes()}});
    traffic.push_back(
        {node.name(), FormatBytes(node.send_bytes()), FormatBytes(node.receive_bytes())});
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
  if (plan.has_network_bytes()) {
    summary.push_back({"Between nodes:", FormatBytes(plan.network_bytes())});
  } else {
    summary.push_back({"Between nodes:", "not known; the spec does not give the new layout"});
  }
  if (plan.has_full_reload_bytes()) {
    summary.push_back({"A full reload:", FormatBytes(plan.full_reload_bytes())});
  }
  output.text = Format(summary);
  if (!ranks.text.empty()) output.text += "\n" + ranks.text;
  if (!plan.nodes().empty()) output.text += "\n" + Format(traffic);
  return output;
}

}  // namespace ptc::ctl
