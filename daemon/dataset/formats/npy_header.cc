#include "daemon/dataset/formats/npy_header.h"

#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "ptc/status.h"
#include "re2/re2.h"

namespace ptc::dataset {
namespace {

constexpr int kMaxDepth = 32;

absl::Status Malformed(const std::string& what) {
  return absl::InvalidArgumentError(
      absl::StrCat("the header is damaged: ", what, ". Save the array again with numpy.save"));
}

// A Python literal. A dictionary's items are its keys and values in turn.
struct Literal {
  enum Kind { kString, kWord, kSequence, kDictionary };
  Kind kind = kWord;
  // As written.
  std::string text;
  std::vector<Literal> items;

  std::string Unquoted() const { return kind == kString ? text.substr(1, text.size() - 2) : ""; }
};

void SkipSpace(std::string_view& rest) {
  while (!rest.empty() && absl::ascii_isspace(rest.front())) rest.remove_prefix(1);
}

bool Take(std::string_view& rest, char byte) {
  SkipSpace(rest);
  if (!rest.starts_with(byte)) return false;
  rest.remove_prefix(1);
  return true;
}

std::optional<Literal> TakeLiteral(std::string_view& rest, int depth) {
  SkipSpace(rest);
  if (rest.empty() || depth > kMaxDepth) return std::nullopt;
  const std::string_view start = rest;
  const char first = rest.front();
  Literal literal;
  if (const size_t bracket = std::string_view("([{").find(first); bracket != std::string::npos) {
    literal.kind = first == '{' ? Literal::kDictionary : Literal::kSequence;
    const char closer = ")]}"[bracket];
    rest.remove_prefix(1);
    while (!Take(rest, closer)) {
      std::optional<Literal> item = TakeLiteral(rest, depth + 1);
      if (!item) return std::nullopt;
      literal.items.push_back(*std::move(item));
      const bool key = first == '{' && literal.items.size() % 2 == 1;
      if (!Take(rest, key ? ':' : ',') && (key || !rest.starts_with(closer))) return std::nullopt;
    }
  } else if (first == '\'' || first == '"') {
    literal.kind = Literal::kString;
    size_t end = 1;
    while (end < rest.size() && rest[end] != first) end += rest[end] == '\\' ? 2 : 1;
    if (end >= rest.size()) return std::nullopt;
    rest.remove_prefix(end + 1);
  } else {
    while (!rest.empty() && absl::ascii_isalnum(rest.front())) rest.remove_prefix(1);
    if (rest.size() == start.size()) return std::nullopt;
  }
  literal.text = start.substr(0, start.size() - rest.size());
  return literal;
}

absl::StatusOr<std::vector<int64_t>> ShapeOf(const Literal& tuple) {
  if (tuple.kind != Literal::kSequence) return Malformed("a shape is not a tuple");
  std::vector<int64_t> shape;
  for (const Literal& item : tuple.items) {
    std::string digits = item.text;
    if (digits.ends_with('L')) digits.pop_back();  // Python 2 wrote long integers so.
    if (!absl::SimpleAtoi(digits, &shape.emplace_back())) return Malformed("a size is no number");
  }
  return shape;
}

absl::StatusOr<int64_t> ScalarBytes(const std::string& type) {
  static const LazyRE2 object_pattern = {R"([<>|=]?O\d*)"};
  static const LazyRE2 scalar_pattern = {R"([<>|=]?([biufcSUVMm])(\d{1,9})(?:\[\w+\])?)"};
  if (RE2::FullMatch(type, *object_pattern)) {
    return absl::InvalidArgumentError(
        "this is an object array, which is a pickle without rows of bytes. Save it with a numeric "
        "dtype, padding the rows to one length, or as JSONL");
  }
  char kind = 0;
  int64_t count = 0;
  if (!RE2::FullMatch(type, *scalar_pattern, &kind, &count))
    return Malformed("the dtype is unknown");
  return kind == 'U' ? 4 * count : count;
}

// A structured dtype is a list of (name, dtype) and (name, dtype, shape), padding included.
absl::StatusOr<int64_t> ItemBytes(const Literal& descr) {
  if (descr.kind != Literal::kSequence) return ScalarBytes(descr.Unquoted());
  int64_t total = 0;
  for (const Literal& field : descr.items) {
    if (field.items.size() != 2 && field.items.size() != 3) return Malformed("a field is invalid");
    PTC_ASSIGN_OR_RETURN(int64_t bytes, ItemBytes(field.items[1]));
    if (field.items.size() == 3) {
      PTC_ASSIGN_OR_RETURN(const std::vector<int64_t> shape, ShapeOf(field.items[2]));
      PTC_ASSIGN_OR_RETURN(bytes, ArrayBytes(bytes, shape));
    }
    if (__builtin_add_overflow(total, bytes, &total)) return Malformed("the dtype is too large");
  }
  return total;
}

}  // namespace

absl::StatusOr<int64_t> ArrayBytes(int64_t factor, const std::vector<int64_t>& shape) {
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(factor, size, &factor)) return Malformed("a shape is too large");
  }
  return factor;
}

absl::StatusOr<NpyHeader> ParseNpyHeader(std::string_view text) {
  const std::optional<Literal> dictionary = TakeLiteral(text, 0);
  SkipSpace(text);
  if (!dictionary || dictionary->kind != Literal::kDictionary || !text.empty()) {
    return Malformed("it is not a Python dictionary");
  }
  const auto find = [&](const char* key) -> absl::StatusOr<const Literal*> {
    for (size_t i = 0; i + 1 < dictionary->items.size(); i += 2) {
      if (dictionary->items[i].Unquoted() == key) return &dictionary->items[i + 1];
    }
    return Malformed(absl::StrFormat("it has no '%s'", key));
  };
  PTC_ASSIGN_OR_RETURN(const Literal* descr, find("descr"));
  PTC_ASSIGN_OR_RETURN(const Literal* order, find("fortran_order"));
  PTC_ASSIGN_OR_RETURN(const Literal* shape, find("shape"));
  if (order->text != "True" && order->text != "False") return Malformed("the order is invalid");

  NpyHeader header = {.descr = descr->text, .fortran_order = order->text == "True"};
  if (descr->kind == Literal::kString) header.descr = absl::StrCat("'", descr->Unquoted(), "'");
  PTC_ASSIGN_OR_RETURN(header.item_bytes, ItemBytes(*descr));
  PTC_ASSIGN_OR_RETURN(header.shape, ShapeOf(*shape));
  return header;
}

}  // namespace ptc::dataset
