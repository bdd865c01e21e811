#include "daemon/cluster/record_format.h"

#include <memory>
#include <string>
#include <utility>

#include "daemon/base/checksum.h"
#include "daemon/base/stored_format.h"
#include "daemon/cluster/job_keys.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/gzip_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "ptc/status.h"

namespace ptc {
namespace {

constexpr int kWholeVersion = 1;

std::string ListKey(const std::string& uid, const std::string& hash) {
  return DataPrefix(uid) + "lists/" + hash;
}

// Every node reads a new list at the same moment, and nodes' names have much in common.
std::string Compress(const std::string& content) {
  std::string compressed;
  google::protobuf::io::StringOutputStream output(&compressed);
  {
    google::protobuf::io::GzipOutputStream gzip(&output);
    google::protobuf::io::CodedOutputStream(&gzip).WriteString(content);
  }
  return compressed;
}

// Of damaged input, only the part before the damage.
std::string Decompress(const std::string& compressed) {
  google::protobuf::io::ArrayInputStream input(compressed.data(),
                                               static_cast<int>(compressed.size()));
  google::protobuf::io::GzipInputStream gzip(&input);
  std::string content;
  const void* data = nullptr;
  for (int size = 0; gzip.Next(&data, &size);) content.append(static_cast<const char*>(data), size);
  return content;
}

}  // namespace

absl::StatusOr<TextLists> PutRecord(const Membership& membership, v1::JobRecord job,
                                    const TextLists& old, Catalog::Transaction& transaction) {
  v1::JobRecord packed = job;
  TextLists lists = Pack(packed);
  if (!lists.empty()) {
    PTC_ASSIGN_OR_RETURN(const bool readable, membership.AllReadPackedRecords());
    if (!readable) lists.clear();
  }
  for (const auto& [hash, content] : lists) {
    if (!old.contains(hash))
      transaction.puts.push_back({ListKey(job.uid(), hash), Compress(*content)});
  }
  for (const auto& [hash, content] : old) {
    if (!lists.contains(hash)) transaction.deletes.push_back({ListKey(job.uid(), hash)});
  }
  std::string key = kJobsPrefix + job.name();
  transaction.puts.push_back({std::move(key), lists.empty() ? Encode(std::move(job), kWholeVersion)
                                                            : Encode(std::move(packed))});
  return lists;
}

absl::StatusOr<std::optional<StoredJob>> DecodeRecord(Catalog& catalog, const Catalog::Entry& entry,
                                                      const TextLists& known) {
  StoredJob job{.revision = entry.revision};
  PTC_ASSIGN_OR_RETURN(job.record, Decode<v1::JobRecord>(entry.value, entry.key));
  if (job.record.version() == kWholeVersion) return job;
  job.record.set_version(kWholeVersion);

  const auto find = [&](const std::string& hash) -> absl::StatusOr<TextLists::mapped_type> {
    if (const auto found = known.find(hash); found != known.end()) return found->second;
    const std::string key = ListKey(job.record.uid(), hash);
    PTC_ASSIGN_OR_RETURN(const std::optional<Catalog::Entry> list, catalog.Get(key));
    auto content = std::make_shared<const std::string>(list ? Decompress(list->value) : "");
    if (ContentHash(*content) == hash) return content;
    return absl::DataLossError(key + " is missing from the catalog, or damaged");
  };
  absl::StatusOr<TextLists> lists = Unpack(job.record, find);
  if (absl::IsDataLoss(lists.status())) {
    PTC_ASSIGN_OR_RETURN(const std::optional<Catalog::Entry> now, catalog.Get(entry.key));
    if (now != entry) return std::nullopt;
  }
  PTC_ASSIGN_OR_RETURN(job.lists, std::move(lists));
  return job;
}

}  // namespace ptc
