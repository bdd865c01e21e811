#include "fuse/tree.h"

#include <utility>

namespace ptc::fuse {
namespace {

class StringReader : public Reader {
 public:
  explicit StringReader(std::shared_ptr<const std::string> bytes) : bytes_(std::move(bytes)) {}

  absl::Status Read(int64_t offset, absl::Span<char> out) override {
    bytes_->copy(out.data(), out.size(), offset);
    return absl::OkStatus();
  }

 private:
  std::shared_ptr<const std::string> bytes_;
};

class FixedDirectory : public Directory {
 public:
  explicit FixedDirectory(std::map<std::string, Node> children) : children_(std::move(children)) {}

  absl::StatusOr<Node> Lookup(const std::string& name) const override {
    const auto child = children_.find(name);
    if (child == children_.end()) return NoSuchEntry();
    return child->second;
  }

  absl::StatusOr<Listing> List() const override {
    std::vector<Entry> entries;
    entries.reserve(children_.size());
    for (const auto& [name, node] : children_) entries.push_back({name, KindOf(node)});
    return ListingOf(std::move(entries));
  }

 private:
  std::map<std::string, Node> children_;
};

}  // namespace

absl::Status NoSuchEntry() { return absl::NotFoundError("no such entry"); }

Listing ListingOf(std::vector<Entry> entries) {
  const int64_t size = std::ssize(entries);
  return {size, [entries = std::move(entries)](int64_t index) { return entries[index]; }};
}

File FileOf(std::string bytes) {
  auto shared = std::make_shared<const std::string>(std::move(bytes));
  return {std::ssize(*shared), [shared] { return std::make_unique<StringReader>(shared); }};
}

DirectoryPtr DirectoryOf(std::map<std::string, Node> children) {
  return std::make_shared<FixedDirectory>(std::move(children));
}

Kind KindOf(const Node& node) {
  if (std::holds_alternative<File>(node.value)) return Kind::kFile;
  return std::holds_alternative<Link>(node.value) ? Kind::kLink : Kind::kDirectory;
}

}  // namespace ptc::fuse
