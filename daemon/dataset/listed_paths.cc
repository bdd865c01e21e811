#include "daemon/dataset/listed_paths.h"

#include "ptc/v1/sources.pb.h"

namespace ptc::dataset {

void MoveLongPaths(v1::Dataset& dataset, std::string& sources) {
  constexpr size_t kMaxBytesInRecord = 256;
  v1::Sources list;
  *list.mutable_listed_paths() = dataset.options().paths();
  if (list.ByteSizeLong() <= kMaxBytesInRecord) return;
  // Protobuf reads two messages in a row as one that has the fields of both.
  list.AppendToString(&sources);
  dataset.mutable_options()->clear_paths();
}

}  // namespace ptc::dataset
