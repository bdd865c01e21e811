#include "client/ptcctl/request_check.h"

#include <unistr.h>

#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "ptc/status.h"

namespace ptc::ctl {

using google::protobuf::FieldDescriptor;

absl::Status CheckUtf8(const std::string& text) {
  if (u8_check(reinterpret_cast<const uint8_t*>(text.data()), text.size()) == nullptr) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "'", absl::CHexEscape(text),
      "' is not UTF-8. If it is a path, rename the file or folder, or name a symbolic link to it"));
}

absl::Status CheckUtf8(const google::protobuf::Message& request) {
  const google::protobuf::Reflection& values = *request.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  values.ListFields(request, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool list = field->is_repeated();
    const int count = list ? values.FieldSize(request, field) : 1;
    for (int i = 0; i < count; ++i) {
      if (field->type() == FieldDescriptor::TYPE_STRING) {
        PTC_RETURN_IF_ERROR(CheckUtf8(list ? values.GetRepeatedString(request, field, i)
                                           : values.GetString(request, field)));
      } else if (field->type() == FieldDescriptor::TYPE_MESSAGE) {
        PTC_RETURN_IF_ERROR(CheckUtf8(list ? values.GetRepeatedMessage(request, field, i)
                                           : values.GetMessage(request, field)));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace ptc::ctl
