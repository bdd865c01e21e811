#pragma once

#include <string>

#include "absl/status/status.h"

namespace google::protobuf {
class Message;
}  // namespace google::protobuf

namespace ptc::ctl {

// Fails, showing the text, if a string of `request` is not UTF-8. Arguments and the working
// directory can have any bytes, but a daemon could not parse such a request, nor say why.
absl::Status CheckUtf8(const google::protobuf::Message& request);
absl::Status CheckUtf8(const std::string& text);

}  // namespace ptc::ctl
