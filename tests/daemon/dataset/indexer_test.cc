#include "daemon/dataset/indexer.h"

#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "daemon/dataset/data_roots.h"
#include "daemon/dataset/formats/json_syntax.h"
#include "daemon/dataset/index_file.h"
#include "daemon/dataset/lru_cache.h"
#include "daemon/dataset/survey.h"
#include "tests/daemon/dataset/parser_check.h"
#include "tests/daemon/dataset/test_node.h"
#include "tests/status_matchers.h"

namespace ptc::dataset {
namespace {

using absl::StatusCode;

class IndexerTest : public testing::Test {
 protected:
  absl::StatusOr<v1::Sources> Index() {
    const DataRoots roots({dir.path()}, "");
    const auto open = [&](const std::string& name) -> absl::StatusOr<InputPtr> {
      return roots.Open(name);
    };
    PTC_ASSIGN_OR_RETURN(v1::Sources surveyed, Survey({path}, {}, open));
    const auto progress = [&](int64_t done_bytes, int64_t total_bytes) {
      reports.push_back(1.0 * done_bytes / total_bytes);
      return true;
    };
    const Indexer indexer = {dir.path(), [&](const v1::Source&) { return roots.Open(path); },
                             progress, LocalFile::kDigestBlockBytes};
    return indexer.Index(std::move(surveyed));
  }

  TempDir dir;
  const std::string path = dir.path() / "a.jsonl";
  std::vector<double> reports;
};

TEST_F(IndexerTest, PiecesOnSeveralThreadsGiveTheLinesInOrderAndTheIndexIsReused) {
  std::string text;
  std::vector<ByteRange> lines;
  for (int i = 0; i < 20'000; ++i) {
    const int64_t begin = std::ssize(text);
    text += '"' + std::string(i == 5000 ? 700'000 : i % 97, 'x') + '"';
    lines.push_back({begin, std::ssize(text)});
    text += "\r\n";
  }
  WriteFile(path, text);
  ASSERT_OK_AND_ASSIGN(const v1::Sources sources, Index());
  ASSERT_EQ(sources.files(0).samples(), lines.size());
  ASSERT_OK_AND_ASSIGN(const auto index, IndexFile::Open(dir.path() / sources.index_name()));
  for (size_t i = 0; i < lines.size(); ++i) {
    Sample sample;
    ASSERT_OK(index->Find({{static_cast<int64_t>(i), &sample}}));
    ASSERT_EQ(sample.range, lines[i]) << i;
  }
  EXPECT_GT(reports.size(), 10);
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.back(), 1);

  reports.clear();
  ASSERT_OK_AND_ASSIGN(const v1::Sources again, Index());
  EXPECT_EQ(again.SerializeAsString(), sources.SerializeAsString());
  EXPECT_THAT(reports, testing::IsEmpty());
}

TEST_F(IndexerTest, ReportsTheFirstOfSeveralFaultsAndLeavesNoFile) {
  std::string text;
  for (int line = 1; line < 400'000; ++line) text += line < 170'000 ? "{}\n" : "{]\n";
  WriteFile(path, text);
  EXPECT_THAT(Index(), FailsWith(StatusCode::kInvalidArgument, "a.jsonl, line 170000: invalid"));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir.path()), {}), 1);
}

TEST_F(IndexerTest, LinesOfManyPiecesAreEachFoundOnce) {
  std::string text;
  std::vector<ByteRange> lines;
  for (const int size : {4 << 20, 2, (4 << 20) - 1, (4 << 20) + 1, 5 << 20}) {
    if (!text.empty()) text += "\r\n\xef\xbb\xbf";
    lines.push_back({std::ssize(text), std::ssize(text) + size});
    text += '"' + std::string(size - 2, 'x') + '"';
  }
  WriteFile(path, text);
  ASSERT_OK_AND_ASSIGN(const v1::Sources sources, Index());
  ASSERT_EQ(sources.files(0).samples(), lines.size());
  ASSERT_OK_AND_ASSIGN(const auto index, IndexFile::Open(dir.path() / sources.index_name()));
  for (size_t i = 0; i < lines.size(); ++i) {
    Sample sample;
    ASSERT_OK(index->Find({{static_cast<int64_t>(i), &sample}}));
    EXPECT_EQ(sample.range, lines[i]) << i;
  }
}

// The header of an empty file.
std::string TarHeader(const std::string& name) {
  std::string block = name;
  block.resize(512);
  const int sum = std::accumulate(name.begin(), name.end(), 8 * ' ');
  return block.replace(148, 7, absl::StrFormat("%07o", sum));
}

TEST_F(IndexerTest, AnUngroupedTarIsRefusedUnlessItIsADatasetAlready) {
  WriteFile(path,
            TarHeader("a.jpg") + TarHeader("b.jpg") + TarHeader("a.txt") + std::string(1024, '\0'));
  EXPECT_THAT(Index(), FailsWith(StatusCode::kInvalidArgument, "not next to each other"));

  const DataRoots roots({dir.path()}, "");
  const auto open = [&](const std::string& name) -> absl::StatusOr<InputPtr> {
    return roots.Open(name);
  };
  ASSERT_OK_AND_ASSIGN(v1::Sources stored, Survey({path}, {}, open));
  stored.mutable_files(0)->set_samples(3);
  stored.set_index_name("stored.index");
  const Indexer indexer = {dir.path(), [&](const v1::Source&) { return roots.Open(path); }};
  ASSERT_OK(indexer.Rebuild(stored));
  ASSERT_OK_AND_ASSIGN(const auto index, IndexFile::Open(dir.path() / stored.index_name()));
  Sample last;
  ASSERT_OK(index->Find({{2, &last}}));
  EXPECT_EQ(last.range, (ByteRange{1024, 1536}));
}

TEST(LinesTest, AnyMixOfEndsAndMarksScansAlikeInPiecesAndSurvivesAPart) {
  const std::array<const char*, 7> tokens = {"a",        "\n", "\r", " ", "\xef\xbb\xbf",
                                             "\xc3\xa9", "\f"};
  int64_t total = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    std::string text;
    for (int i = 0; i < seed % 20; ++i) text += tokens[random() % tokens.size()];
    const absl::StatusOr<int64_t> samples = CheckParser("text", text);
    ASSERT_OK(samples) << "seed " << seed;
    total += *samples;
  }
  EXPECT_GT(total, 2000);
}

TEST(JsonSyntaxTest, AcceptsWhatPythonReadsAndFindsTheFirstFault) {
  for (const char* text : {R"( {"a": [1, -0.5E+3, {}, []], "\u00e9\n": null} )", "NaN", "-Infinity",
                           R"("\ud83d")", "1e999"}) {
    EXPECT_EQ(FindJsonError(text), std::nullopt) << text;
  }
  const std::vector<std::pair<std::string, size_t>> faults = {
      {"[1,]", 3},       {"{}{}", 2},
      {"01", 1},         {"1.", 2},
      {R"({"a" 1})", 5}, {"[1}", 2},
      {"\"\t\"", 1},     {R"("\x")", 2},
      {R"("\u12")", 5},  {std::string(1 << 20, '['), 1 << 20}};
  for (const auto& [text, at] : faults) EXPECT_EQ(FindJsonError(text), at) << text.substr(0, 20);
}

TEST(LruCacheTest, KeepsTheRecentlyUsedWithinItsCapacityAndNoFailure) {
  LruCache<int> cache(10, [](int value) { return value; });
  const auto get = [&](const char* key, int value) {
    return **cache.Get(key, [&] { return std::make_shared<int>(value); });
  };
  get("a", 4);
  get("b", 4);
  EXPECT_EQ(get("a", 0), 4);
  get("c", 4);
  EXPECT_TRUE(cache.Contains("a"));
  EXPECT_FALSE(cache.Contains("b"));
  EXPECT_FALSE(cache.Get("d", [] { return absl::UnavailableError("down"); }).ok());
  EXPECT_EQ(get("d", 1), 1);
}

}  // namespace
}  // namespace ptc::dataset
