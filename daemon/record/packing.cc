#include "daemon/record/packing.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "daemon/base/checksum.h"
#include "ptc/status.h"

namespace ptc {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// A field with more stays out of the record.
constexpr size_t kMaxInlineBytes = 128;
// Begins a text that stands for a list, and is followed by its hash.
constexpr char kMark = '\0';

// A field of type string, single or repeated, that is set.
struct TextField {
  v1::TextList Get() const {
    v1::TextList list;
    if (!field->is_repeated()) list.add_texts(reflection().GetString(*message, field));
    for (int i = 0; field->is_repeated() && i < reflection().FieldSize(*message, field); ++i) {
      list.add_texts(reflection().GetRepeatedString(*message, field, i));
    }
    return list;
  }
  void Set(v1::TextList list) const {
    reflection().ClearField(message, field);
    for (std::string& text : *list.mutable_texts()) {
      if (field->is_repeated()) {
        reflection().AddString(message, field, std::move(text));
      } else {
        reflection().SetString(message, field, std::move(text));
      }
    }
  }
  const google::protobuf::Reflection& reflection() const { return *message->GetReflection(); }

  Message* message;
  const FieldDescriptor* field;
};

// Not those of datasets and requests, of which there can be more than one commit could write.
std::vector<TextField> TextFieldsOf(v1::JobRecord& job) {
  std::vector<Message*> messages;
  if (job.has_generation()) messages.push_back(job.mutable_generation());
  if (job.has_rescale()) messages.push_back(job.mutable_rescale());
  for (Message& past : *job.mutable_past_generations()) messages.push_back(&past);
  for (Message& snapshot : *job.mutable_snapshots()) messages.push_back(&snapshot);
  for (Message& pin : *job.mutable_pins()) messages.push_back(&pin);

  std::vector<TextField> found;
  for (size_t next = 0; next < messages.size(); ++next) {
    Message* message = messages[next];
    const google::protobuf::Reflection& reflection = *message->GetReflection();
    std::vector<const FieldDescriptor*> fields;
    reflection.ListFields(*message, &fields);
    for (const FieldDescriptor* field : fields) {
      if (field->type() == FieldDescriptor::TYPE_STRING) found.push_back({message, field});
      if (field->type() != FieldDescriptor::TYPE_MESSAGE) continue;
      if (!field->is_repeated()) messages.push_back(reflection.MutableMessage(message, field));
      for (int i = 0; field->is_repeated() && i < reflection.FieldSize(*message, field); ++i) {
        messages.push_back(reflection.MutableRepeatedMessage(message, field, i));
      }
    }
  }
  return found;
}

bool HasManyNodes(const v1::JobRecord& job) {
  size_t longest =
      std::max(job.generation().devices().size(), job.rescale().request().devices().size());
  for (const v1::SnapshotRecord& snapshot : job.snapshots()) {
    size_t size_bytes = 0;
    for (const std::string& holder : snapshot.holders()) size_bytes += holder.size();
    longest = std::max(longest, size_bytes);
  }
  return longest > kMaxInlineBytes;
}

bool IsMarked(const v1::TextList& list) { return list.texts(0).starts_with(kMark); }

}  // namespace

TextLists Pack(v1::JobRecord& job) {
  TextLists lists;
  // Older daemons cannot read a packed record, and a small job would gain little.
  if (!HasManyNodes(job)) return lists;
  for (const TextField& field : TextFieldsOf(job)) {
    const v1::TextList list = field.Get();
    // A user's text may look like a mark, and is then taken out too.
    if (list.ByteSizeLong() <= kMaxInlineBytes && !IsMarked(list)) continue;
    auto content = std::make_shared<const std::string>(list.SerializeAsString());
    const std::string hash = ContentHash(*content);
    lists[hash] = std::move(content);
    v1::TextList mark;
    mark.add_texts(kMark + hash);
    field.Set(std::move(mark));
  }
  return lists;
}

absl::StatusOr<TextLists> Unpack(v1::JobRecord& job, FindList find) {
  TextLists lists;
  for (const TextField& field : TextFieldsOf(job)) {
    v1::TextList list = field.Get();
    if (!IsMarked(list)) continue;
    const std::string hash = list.texts(0).substr(1);
    if (!lists.contains(hash)) {
      PTC_ASSIGN_OR_RETURN(lists[hash], find(hash));
    }
    if (!list.ParseFromString(*lists[hash])) {
      return absl::DataLossError("a list of job '" + job.name() + "' is damaged");
    }
    field.Set(std::move(list));
  }
  return lists;
}

}  // namespace ptc
