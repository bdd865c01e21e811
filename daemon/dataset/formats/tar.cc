#include "daemon/dataset/formats/tar.h"

#include <xxhash.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "daemon/dataset/formats/tar_members.h"
#include "ptc/status.h"

namespace ptc::dataset {
namespace {

constexpr size_t kMaxFields = 1 << 16;

// The key under which the webdataset library files a regular member, unless it skips it.
std::optional<std::string> KeyOf(const std::string& name) {
  const std::string_view top = std::string_view(name).substr(0, name.find('/'));
  if (top.size() >= 4 && top.starts_with("__") && top.ends_with("__")) return std::nullopt;
  const size_t slash = name.rfind('/');
  const size_t base = slash == std::string::npos ? 0 : slash + 1;
  const size_t dot = name.find('.', base);
  if (dot == std::string::npos || dot == 0) return std::nullopt;
  // The library's pattern takes a dot-file only from a folder whose own name has no dot.
  if (dot == base) {
    const std::string_view folder = std::string_view(name).substr(0, slash);
    if (folder.find('.', folder.rfind('/') + 1) != std::string_view::npos) return std::nullopt;
  }
  return name.substr(0, dot);
}

std::optional<std::string> KeyOf(const TarMember& member) {
  return member.regular ? KeyOf(member.name) : std::nullopt;
}

// The same for keys that are equal, or would be after a renaming.
uint64_t HashOf(std::string_view key) {
  while (key.starts_with("./")) key.remove_prefix(2);
  return XXH3_64bits(key.data(), key.size());
}

// Refuses a member that readers would leave out of its sample, or take for a sample.
absl::Status CheckMember(const Input& input, const TarMember& member) {
  const auto refuse = [&](const char* problem) {
    return input.ErrorAt(member.range.begin, absl::StrFormat("'%s' %s", member.name, problem));
  };
  if (member.link && KeyOf(member.name)) {
    return refuse(
        "is a link, so its sample would lack it. Write the archive again with: tar --dereference "
        "--hard-dereference --sort=name");
  }
  const std::string_view base = std::string_view(member.name).substr(member.name.rfind('/') + 1);
  if ((base.starts_with("._") || base == ".DS_Store") && KeyOf(member)) {
    return refuse(
        "is macOS metadata, which would count as a sample. Write the archive again with: "
        "COPYFILE_DISABLE=1 tar --exclude='._*' --exclude=.DS_Store");
  }
  return absl::OkStatus();
}

// Tells the rest of an earlier sample from another sample with its key, which repeats a field.
class SeenSamples {
 public:
  // False if the key has been seen, but with none of these fields.
  bool Add(const std::string& key, const absl::flat_hash_set<std::string>& fields) {
    bool whole = hashes_.insert(HashOf(key)).second;
    for (const std::string& field : fields) whole |= !hashes_.insert(HashOf(key + field)).second;
    return whole;
  }

 private:
  // Of keys, and of keys with a field.
  absl::flat_hash_set<uint64_t> hashes_;
};

// The members that make up a sample.
absl::StatusOr<std::vector<TarMember>> FieldsOf(const Sample& sample, OpenSource open) {
  PTC_ASSIGN_OR_RETURN(const InputPtr input, open(sample.file));
  std::vector<TarMember> fields;
  PTC_RETURN_IF_ERROR(ForEachTarMember(*input, sample.range, [&](const TarMember& member) {
    if (KeyOf(member)) fields.push_back(member);
    return absl::OkStatus();
  }));
  if (fields.empty()) return input->ErrorAt(sample.range.begin, "the index names no sample");
  return fields;
}

class Tar : public Format {
 public:
  absl::Status Scan(const v1::Source& source, const Input& input, ByteRange piece,
                    SampleSink sink) const override {
    std::optional<std::string> key;
    ByteRange range;
    absl::flat_hash_set<std::string> fields;
    int64_t end = 0;
    // A dataset that an earlier release accepted keeps its samples when its index is built again.
    const bool is_new = source.samples() == 0;
    SeenSamples seen;
    const auto finish = [&] {
      if (!key) return absl::OkStatus();
      if (is_new && !seen.Add(*key, fields)) {
        return input.ErrorAt(
            range.begin,
            absl::StrFormat(
                "the members of the sample '%s' are not next to each other. Write the archive "
                "again in the order of the names, such as with: tar --sort=name",
                *key));
      }
      return sink(range, static_cast<uint16_t>(HashOf(*key)));
    };

    PTC_RETURN_IF_ERROR(ForEachTarMember(input, piece, [&](const TarMember& member) {
      // An end marker would end a part early, so no sample may reach across one.
      if (std::exchange(end, member.range.end) != member.range.begin) {
        PTC_RETURN_IF_ERROR(finish());
        key.reset();
      }
      if (is_new) PTC_RETURN_IF_ERROR(CheckMember(input, member));
      std::optional<std::string> own = KeyOf(member);
      if (!own) return absl::OkStatus();
      if (own != key) {
        PTC_RETURN_IF_ERROR(finish());
        key = std::move(own);
        range.begin = member.range.begin;
        fields.clear();
      }
      range.end = member.range.end;
      if (fields.insert(absl::AsciiStrToLower(member.name.substr(key->size()))).second &&
          fields.size() <= kMaxFields) {
        return absl::OkStatus();
      }
      return input.ErrorAt(
          member.range.begin,
          absl::StrFormat("'%s' repeats a field of the sample '%s', or gives it over %d. Rename or "
                          "remove the member",
                          member.name, *key, kMaxFields));
    }));
    // Without the marker, a file that was cut between two members would pass for whole.
    if (piece.end - end < kTarBlockBytes) return input.Truncated(end, "the archive");
    return finish();
  }

  absl::StatusOr<Part> Assemble(const v1::Sources&, absl::Span<const Sample> samples,
                                OpenSource open) const override {
    Part part;
    bool renamed = false;
    for (size_t i = 0; i < samples.size(); ++i) {
      const Sample& sample = samples[i];
      const int64_t begin = part.content.size();
      std::vector<TarMember> fields;
      if (i > 0 && sample.tag == samples[i - 1].tag) {
        PTC_ASSIGN_OR_RETURN(const auto previous, FieldsOf(samples[i - 1], open));
        PTC_ASSIGN_OR_RETURN(fields, FieldsOf(sample, open));
        renamed = *KeyOf(fields.front()) == (renamed ? "./" : "") + *KeyOf(previous.front());
      } else {
        renamed = false;
      }
      if (renamed) {
        for (const TarMember& field : fields) {
          part.content.Append(TarRenaming(field, "./" + field.name));
          part.content.Append(sample.file, {field.header, field.range.end});
        }
      } else {
        part.content.Append(sample.file, sample.range);
      }
      part.offsets.push_back({begin, part.content.size()});
    }
    part.content.Append(std::string(2 * kTarBlockBytes, '\0'));
    return part;
  }
};

}  // namespace

const Format& TarFormat() {
  static const Tar format;
  return format;
}

bool LooksLikeTar(std::string_view head) { return IsTarHeader(head); }

}  // namespace ptc::dataset
