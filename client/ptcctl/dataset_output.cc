#include "client/ptcctl/dataset_output.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace ptc::ctl {

Output DescribeDataset(const v1::Dataset& dataset) {
  const v1::DatasetOptions& options = dataset.options();
  Json changes = Json::array();
  std::string batches = absl::StrCat(options.global_batch(), " from step ", options.first_step());
  for (const v1::BatchChange& change : options.batch_changes()) {
    changes.push_back({{"step", change.step()}, {"global_batch", change.global_batch()}});
    absl::StrAppend(&batches, ", ", change.global_batch(), " from step ", change.step());
  }
  Output output;
  output.json = {
      {"name", dataset.name()},
      {"samples", dataset.samples()},
      {"format", options.format()},
      {"paths", std::vector(options.paths().begin(), options.paths().end())},
      {"global_batch", options.global_batch()},
      {"batch_changes", changes},
      {"first_step", options.first_step()},
      {"epochs", options.epochs()},
      {"shuffle", !options.no_shuffle()},
      {"seed", options.seed()},
      {"shuffle_block", ValueOrNull(options.shuffle_block() != 0, options.shuffle_block())},
      {"record_bytes", ValueOrNull(options.record_bytes() != 0, options.record_bytes())},
      {"sequence_length", ValueOrNull(options.sequence_length() != 0, options.sequence_length())},
  };
  output.text = absl::StrFormat(
      "Dataset %s: %s (%s), %s, %s, global batch %s\n", dataset.name(),
      Count(dataset.samples(), "sample"), options.format(), Count(options.epochs(), "epoch"),
      options.no_shuffle() ? "in order" : absl::StrCat("seed ", options.seed()), batches);
  return output;
}

}  // namespace ptc::ctl
