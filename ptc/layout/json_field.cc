#include "ptc/layout/json_field.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "nlohmann/json.hpp"
#include "ptc/status.h"
#include "rapidjson/encodedstream.h"
#include "rapidjson/memorystream.h"
#include "rapidjson/stringbuffer.h"

namespace ptc {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxDepth = 16;
// `{}` takes thirty times its size in memory. The limits admit 2^20 tensors.
constexpr int64_t kMaxListItems = 1 << 20;
constexpr int64_t kMaxAllocations = 10 << 20;
constexpr size_t kMaxShownBytes = 60;

std::string Shown(absl::string_view text) {
  return absl::StrCat(absl::Utf8SafeCHexEscape(text.substr(0, kMaxShownBytes)),
                      text.size() > kMaxShownBytes ? "..." : "");
}

// PowerShell's `>` writes UTF-16. RapidJSON tells the encodings apart, as RFC 4627 describes.
absl::StatusOr<std::string> ToUtf8(absl::string_view bytes) {
  // It looks at four bytes. An odd byte at the end is a line end that some other tool has added.
  std::string units(bytes);
  units.resize(std::max<size_t>(4, bytes.size() - bytes.size() % 2));
  rapidjson::MemoryStream raw(units.data(), units.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> input(raw);
  // The parser checks UTF-8 itself, and lets a comment have any bytes.
  if (input.GetType() == rapidjson::kUTF8) {
    return std::string(absl::StripPrefix(bytes, "\xef\xbb\xbf"));
  }
  using Transcoder = rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>;
  rapidjson::StringBuffer text;
  while (input.Peek() != 0 || input.Tell() < units.size()) {
    if (!Transcoder::Transcode(input, text)) {
      return absl::InvalidArgumentError(absl::StrCat("not valid UTF-16 or UTF-32 before byte ",
                                                     input.Tell(), "; save the file as UTF-8"));
    }
  }
  return std::string(text.GetString(), text.GetSize());
}

// Finds what the document parser would pass over in silence, recurse into without end, or
// fill the memory with.
class Checker : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return Value(); }
  bool boolean(bool) override { return Value(); }
  bool number_integer(number_integer_t) override { return Value(); }
  bool number_unsigned(number_unsigned_t) override { return Value(); }
  bool number_float(number_float_t, const string_t&) override { return Value(); }
  bool string(string_t&) override { return Allocate() && Value(); }
  bool binary(binary_t&) override { return Value(); }
  bool start_object(size_t) override { return Open(); }
  bool start_array(size_t) override { return Open(); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool key(string_t& name) override {
    levels_.back().key = name;
    return levels_.back().keys.insert(name).second ? Allocate() : Fail("this key is given twice");
  }

  bool parse_error(size_t, const std::string&, const Json::exception& exception) override {
    absl::string_view reason = exception.what();
    reason.remove_prefix(reason.find(' ') + 1);  // The library's own error number.
    error_ = absl::StrCat("not valid JSON: ",
                          absl::StripPrefix(reason, "parse error at ").substr(0, 300));
    // The reason quotes the input, which may be any bytes.
    std::replace_if(
        error_.begin(), error_.end(), [](char c) { return !absl::ascii_isprint(c); }, '?');
    return false;
  }

  const std::string& error() const { return error_; }

 private:
  struct Level {
    absl::flat_hash_set<std::string> keys;
    std::string key;
    int64_t values = 0;
  };

  bool Value() {
    if (levels_.empty() || ++levels_.back().values <= kMaxListItems ||
        !levels_.back().keys.empty()) {
      return true;
    }
    levels_.pop_back();
    return Fail(absl::StrCat("has more than ", kMaxListItems, " items"));
  }
  bool Allocate() {
    return ++allocations_ <= kMaxAllocations ||
           Fail(absl::StrCat("more than ", kMaxAllocations, " keys, strings, lists and objects"));
  }
  bool Open() {
    if (levels_.size() == kMaxDepth) {
      return Fail(absl::StrCat("nested more than ", kMaxDepth, " levels deep"));
    }
    levels_.emplace_back();
    return Allocate();
  }
  bool Close() {
    levels_.pop_back();
    return Value();
  }
  bool Fail(absl::string_view reason) {
    for (const Level& level : levels_) {
      if (level.keys.empty()) {
        absl::StrAppend(&error_, "[", level.values, "]");
      } else {
        absl::StrAppend(&error_, error_.empty() ? "" : ".", Shown(level.key));
      }
    }
    absl::StrAppend(&error_, error_.empty() ? "" : ": ", reason);
    return false;
  }

  std::vector<Level> levels_;
  int64_t allocations_ = 0;
  std::string error_;
};

}  // namespace

struct JsonField::Document {
  Json root = Json::object();
  absl::Status status;
};

JsonField::JsonField(std::shared_ptr<Document> document, const Json* value, std::string place)
    : document_(std::move(document)), value_(value), place_(std::move(place)) {}

absl::StatusOr<JsonField> JsonField::Parse(absl::string_view text) {
  PTC_ASSIGN_OR_RETURN(const std::string utf8, ToUtf8(text));
  const auto document = std::make_shared<Document>();
  if (!absl::StripAsciiWhitespace(utf8).empty()) {
    Checker checker;
    if (!Json::sax_parse(utf8, &checker, Json::input_format_t::json, /*strict=*/true,
                         /*ignore_comments=*/true)) {
      return absl::InvalidArgumentError(checker.error());
    }
    document->root = Json::parse(utf8, nullptr, /*allow_exceptions=*/false,
                                 /*ignore_comments=*/true);
  }
  return JsonField(document, &document->root, "");
}

bool JsonField::present() const { return value_ != nullptr && !value_->is_null(); }
bool JsonField::is_list() const { return present() && value_->is_array(); }
bool JsonField::is_object() const { return present() && value_->is_object(); }
bool JsonField::is_string() const { return present() && value_->is_string(); }

void JsonField::AllowKeys(std::initializer_list<absl::string_view> keys) const {
  if (!is_object()) return FailExpecting("an object");
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) {
    if (std::find(keys.begin(), keys.end(), entry.key()) == keys.end()) {
      Fail(absl::StrCat("unknown key '", Shown(entry.key()), "'; the keys here are ",
                        absl::StrJoin(keys, ", ")));
    }
  }
}

JsonField JsonField::operator[](const std::string& key) const {
  const Json* child = nullptr;
  if (is_object()) {
    if (const auto found = value_->find(key); found != value_->end()) child = &*found;
  }
  return {document_, child, absl::StrCat(place_, place_.empty() ? "" : ".", Shown(key))};
}

std::vector<std::pair<std::string, JsonField>> JsonField::Entries() const {
  std::vector<std::pair<std::string, JsonField>> entries;
  if (!status().ok()) return entries;
  if (is_object()) {
    for (auto entry = value_->begin(); entry != value_->end(); ++entry) {
      entries.emplace_back(entry.key(), (*this)[entry.key()]);
    }
  } else if (present()) {
    FailExpecting("an object");
  }
  return entries;
}

std::vector<JsonField> JsonField::Items(size_t max_count) const {
  if (!present() || !status().ok()) return {};
  if (!is_list()) return {*this};
  std::vector<JsonField> items;
  if (value_->size() > max_count) {
    Fail(absl::StrCat("has ", value_->size(), " items; the limit is ", max_count));
    return items;
  }
  for (const Json& item : *value_) {
    items.push_back(JsonField(document_, &item, absl::StrCat(place_, "[", items.size(), "]")));
  }
  return items;
}

std::string JsonField::String() const {
  if (is_string()) return value_->get<std::string>();
  FailExpecting("a string");
  return "";
}

int64_t JsonField::Integer(int64_t min, int64_t max) const {
  // Every limit is far below 2^53, so a double is exact. It also admits 768.0 and 4e7.
  const double number = present() && value_->is_number() ? value_->get<double>() : NAN;
  if (number >= static_cast<double>(min) && number <= static_cast<double>(max) &&
      number == std::floor(number)) {
    return static_cast<int64_t>(number);
  }
  FailExpecting(absl::StrCat("a whole number from ", min, " to ", max));
  return min;
}

int64_t JsonField::IntegerOr(int64_t fallback, int64_t min, int64_t max) const {
  return present() ? Integer(min, max) : fallback;
}

bool JsonField::Flag() const {
  if (!present()) return false;
  if (value_->is_boolean()) return value_->get<bool>();
  FailExpecting("true or false");
  return false;
}

void JsonField::Fail(absl::string_view reason) const { Check(absl::InvalidArgumentError(reason)); }

void JsonField::Check(const absl::Status& status) const {
  document_->status.Update(place_.empty() ? status : WithContext(status, place_));
}

absl::Status JsonField::status() const { return document_->status; }

void JsonField::FailExpecting(absl::string_view expected) const {
  if (value_ == nullptr) return Fail(absl::StrCat("missing; expected ", expected));
  std::string found = is_list() ? "a list" : "an object";
  if (value_->is_primitive()) found = value_->dump(-1, ' ', /*ensure_ascii=*/true);
  Fail(absl::StrCat("expected ", expected, ", not ", found.substr(0, kMaxShownBytes)));
}

}  // namespace ptc
