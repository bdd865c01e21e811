#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace ptc {

// `text` with \xNN for each control character that is not in `kept`. So a user's text can neither
// forge a line of a log nor drive a terminal.
inline std::string Printable(std::string_view text, std::string_view kept = "") {
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    // U+0080 to U+009F, in UTF-8.
    const bool high_control = byte == 0xc2 && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    if (high_control) {
      absl::StrAppendFormat(&printable, "\\x%02x", static_cast<unsigned char>(text[++i]));
    } else if ((byte < 0x20 || byte == 0x7f) && kept.find(text[i]) == std::string_view::npos) {
      absl::StrAppendFormat(&printable, "\\x%02x", byte);
    } else {
      printable += text[i];
    }
  }
  return printable;
}

}  // namespace ptc
