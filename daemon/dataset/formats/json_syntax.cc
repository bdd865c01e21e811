#include "daemon/dataset/formats/json_syntax.h"

#include <string>

#include "absl/strings/ascii.h"

namespace ptc::dataset {
namespace {

// Each method that returns false leaves the position at the fault.
class JsonChecker {
 public:
  explicit JsonChecker(std::string_view text) : text_(text) {}

  size_t position() const { return at_; }

  bool Document() {
    // A stack rather than recursion, since nesting is up to the input.
    std::string closers;
    while (true) {
      SkipSpace();
      if (const char opener = Peek(); opener == '{' || opener == '[') {
        const char closer = opener == '{' ? '}' : ']';
        ++at_;
        if (!Token(closer)) {
          closers.push_back(closer);
          if (closer == '}' && !Key()) return false;
          continue;
        }
      } else if (!Scalar()) {
        return false;
      }
      while (!closers.empty() && Token(closers.back())) closers.pop_back();
      if (closers.empty()) break;
      if (!Token(',') || (closers.back() == '}' && !Key())) return false;
    }
    SkipSpace();
    return at_ == text_.size();
  }

 private:
  char Peek() const { return at_ < text_.size() ? text_[at_] : '\0'; }

  bool Take(char byte) {
    if (Peek() != byte) return false;
    ++at_;
    return true;
  }

  bool Word(std::string_view word) {
    if (!text_.substr(at_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  void SkipSpace() {
    while (Peek() == ' ' || Peek() == '\t' || Peek() == '\r' || Peek() == '\n') ++at_;
  }

  bool Token(char byte) {
    SkipSpace();
    return Take(byte);
  }

  bool Key() { return Token('"') && RestOfString() && Token(':'); }

  bool Scalar() {
    if (Take('"')) return RestOfString();
    if (Take('-')) return Word("Infinity") || Magnitude();
    if (absl::ascii_isdigit(Peek())) return Magnitude();
    return Word("true") || Word("false") || Word("null") || Word("NaN") || Word("Infinity");
  }

  bool Digits() {
    const size_t begin = at_;
    while (absl::ascii_isdigit(Peek())) ++at_;
    return at_ > begin;
  }

  bool Magnitude() {
    if (!Take('0') && !Digits()) return false;
    if (Take('.') && !Digits()) return false;
    if (!Take('e') && !Take('E')) return true;
    if (!Take('+')) Take('-');
    return Digits();
  }

  bool RestOfString() {
    while (!Take('"')) {
      if (static_cast<unsigned char>(Peek()) < ' ') return false;
      if (text_[at_++] != '\\') continue;
      if (Take('u')) {
        for (int digit = 0; digit < 4; ++digit, ++at_) {
          if (!absl::ascii_isxdigit(Peek())) return false;
        }
      } else if (std::string_view(R"("\/bfnrt)").find(Peek()) != std::string_view::npos) {
        ++at_;
      } else {
        return false;
      }
    }
    return true;
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

std::optional<size_t> FindJsonError(std::string_view text) {
  JsonChecker checker(text);
  if (checker.Document()) return std::nullopt;
  return checker.position();
}

}  // namespace ptc::dataset
