// Reading JSON that people wrote, with errors that name the place.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "nlohmann/json_fwd.hpp"

namespace ptc {

// A value in a document, or the absence of one. A value of the wrong kind reads as an empty or
// lowest one, and the document keeps the first such error. So a reader checks status() before it
// relies on what it has read.
class JsonField {
 public:
  // Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and comments. Refuses
  // repeated keys, deep nesting and lists of over 2^20 items. Blank text is an empty object.
  static absl::StatusOr<JsonField> Parse(absl::string_view text);

  // A null counts as absent.
  bool present() const;
  bool is_list() const;
  bool is_object() const;
  bool is_string() const;

  // Requires an object with no other keys than these.
  void AllowKeys(std::initializer_list<absl::string_view> keys) const;
  JsonField operator[](const std::string& key) const;
  // Empty if absent, or after an error.
  std::vector<std::pair<std::string, JsonField>> Entries() const;
  // Likewise. A value that is not a list is a list of one.
  std::vector<JsonField> Items(size_t max_count) const;

  std::string String() const;
  int64_t Integer(int64_t min, int64_t max) const;
  int64_t IntegerOr(int64_t fallback, int64_t min, int64_t max) const;
  // False if absent.
  bool Flag() const;

  // Such as "rules[2].split[0]".
  const std::string& place() const { return place_; }
  void Fail(absl::string_view reason) const;
  // Fails with the status's message unless it is OK.
  void Check(const absl::Status& status) const;
  absl::Status status() const;

 private:
  struct Document;

  JsonField(std::shared_ptr<Document> document, const nlohmann::json* value, std::string place);
  void FailExpecting(absl::string_view expected) const;

  std::shared_ptr<Document> document_;
  const nlohmann::json* value_;
  std::string place_;
};

}  // namespace ptc
