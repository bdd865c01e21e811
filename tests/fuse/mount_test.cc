#include "fuse/mount.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <fstream>
#include <set>

#include "fuse/direct_io.h"
#include "fuse/inode_table.h"
#include "linux/fuse.h"
#include "ptc/status.h"
#include "tests/fuse/skip_without_fuse.h"
#include "tests/status_matchers.h"
#include "tests/temp_dir.h"

namespace ptc::fuse {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBigBytes = 8 << 20;

char ByteAt(int64_t offset) { return static_cast<char>(offset * 31 + offset / 4093); }

bool IsPattern(std::string_view bytes, int64_t offset) {
  return std::ranges::all_of(bytes, [&](char byte) { return byte == ByteAt(offset++); });
}

class PatternReader : public Reader {
 public:
  explicit PatternReader(std::atomic<int64_t>& served) : served_(served) {}

  absl::Status Read(int64_t offset, absl::Span<char> out) override {
    served_ += std::ssize(out);
    for (char& byte : out) byte = ByteAt(offset++);
    return absl::OkStatus();
  }

  // Every other MiB is lent, in two pieces.
  absl::StatusOr<Loans> Lend(int64_t offset, int64_t size) override {
    if ((offset >> 20) % 2 == 0) return Loans();
    const auto owner = std::make_shared<std::string>(size, '\0');
    PTC_RETURN_IF_ERROR(Read(offset, absl::MakeSpan(*owner)));
    const std::string_view bytes = *owner;
    return Loans{{bytes.substr(0, size / 3), owner}, {bytes.substr(size / 3), owner}};
  }

 private:
  std::atomic<int64_t>& served_;
};

// Lists many names, and fails every lookup.
class BrokenDirectory : public Directory {
 public:
  absl::StatusOr<Node> Lookup(const std::string&) const override {
    return absl::UnavailableError("the store is down");
  }
  absl::StatusOr<Listing> List() const override {
    return Listing{5000, [](int64_t index) { return Entry{std::to_string(index), Kind::kFile}; }};
  }
};

class MountTest : public testing::TestWithParam<PageCache> {
 protected:
  void SetUp() override { PTC_SKIP_WITHOUT_FUSE(); }

  absl::StatusOr<std::unique_ptr<Mount>> Start() {
    return Mount::Start(dir.path(), Tree(), GetParam());
  }
  DirectoryPtr Tree() {
    const File big = {kBigBytes, [this] { return std::make_unique<PatternReader>(served); }};
    return DirectoryOf({{"big", {big}},
                        {"small", {FileOf("hello")}},
                        {"link", {Link{"small"}}},
                        {"broken", {std::make_shared<BrokenDirectory>()}}});
  }
  UniqueFd Open(const char* name, int flags = O_RDONLY) const {
    return UniqueFd(open((dir.path() / name).c_str(), flags, 0600));
  }
  std::string Word(const char* name) const {
    std::string word;
    std::ifstream(dir.path() / name) >> word;
    return word;
  }

  TempDir dir;
  std::atomic<int64_t> served = 0;
};

TEST_P(MountTest, ShowsFilesLinksAndLongListings) {
  ASSERT_OK_AND_ASSIGN(const auto mount, Start());
  EXPECT_EQ(Word("link"), "hello");
  EXPECT_EQ(fs::file_size(dir.path() / "big"), kBigBytes);
  EXPECT_FALSE(fs::exists(dir.path() / "absent"));
  const fs::directory_iterator listing(dir.path() / "broken");
  EXPECT_EQ(std::set<fs::path>(begin(listing), end(listing)).size(), 5000);
  EXPECT_FALSE(Open("broken/7").valid());
  EXPECT_EQ(errno, EIO);
}

TEST_P(MountTest, RefusesEveryChange) {
  ASSERT_OK_AND_ASSIGN(const auto mount, Start());
  const auto error = [](int result) { return result < 0 ? errno : 0; };
  const fs::path small = dir.path() / "small";
  EXPECT_EQ(error(Open("small", O_WRONLY).get()), EROFS);
  EXPECT_EQ(error(Open("new", O_WRONLY | O_CREAT).get()), EROFS);
  EXPECT_EQ(error(unlink(small.c_str())), EROFS);
  EXPECT_EQ(error(truncate(small.c_str(), 0)), EROFS);
  EXPECT_EQ(error(mkdir((dir.path() / "new").c_str(), 0700)), EROFS);
}

TEST_P(MountTest, ReadersOfOneHandleGetTheirRangesAndEachBlockIsServedOnce) {
  ASSERT_OK_AND_ASSIGN(const auto mount, Start());
  const UniqueFd file = Open("big");
  std::vector<std::jthread> readers;
  readers.reserve(4);
  for (int reader = 0; reader < 4; ++reader) {
    readers.emplace_back([&, reader] {
      std::string bytes(32 << 10, '\0');
      for (int64_t done = 0; done < kBigBytes / 4; done += std::ssize(bytes)) {
        const int64_t offset = reader * kBigBytes / 4 + done;
        ASSERT_EQ(pread(file.get(), bytes.data(), bytes.size(), offset), bytes.size());
        ASSERT_TRUE(IsPattern(bytes, offset));
      }
    });
  }
  readers.clear();
  EXPECT_LT(served, kBigBytes * 1.1);
}

TEST_P(MountTest, AFileCanBeMapped) {
  ASSERT_OK_AND_ASSIGN(const auto mount, Start());
  void* bytes = mmap(nullptr, kBigBytes, PROT_READ, MAP_SHARED, Open("big").get(), 0);
  ASSERT_NE(bytes, MAP_FAILED);
  EXPECT_TRUE(IsPattern({static_cast<char*>(bytes), kBigBytes}, 0));
  munmap(bytes, kBigBytes);
}

TEST_P(MountTest, UnmountsWhileAFileIsOpenAndRefusesToCoverALiveMount) {
  ASSERT_OK_AND_ASSIGN(auto mount, Start());
  EXPECT_THAT(Start(), FailsWith(absl::StatusCode::kAlreadyExists, "another process serves"));
  const UniqueFd file = Open("big");
  mount.reset();
  EXPECT_TRUE(fs::is_empty(dir.path()));
  char byte = 0;
  EXPECT_EQ(read(file.get(), &byte, 1), -1);
}

TEST_P(MountTest, ClearsTheMountOfAServerThatWasKilledWithAFileOpen) {
  std::array<int, 2> ends = {};
  ASSERT_EQ(pipe(ends.data()), 0);
  const UniqueFd ready(ends[0]);
  const pid_t server = fork();
  ASSERT_GE(server, 0);
  if (server == 0) {
    const auto mount = Start();
    close(ends[1]);
    while (true) pause();
  }
  close(ends[1]);
  char byte = 0;
  EXPECT_EQ(read(ready.get(), &byte, 1), 0);
  const UniqueFd file = Open("big");
  EXPECT_EQ(Word("small"), "hello");
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
  EXPECT_EQ(read(file.get(), &byte, 1), -1);

  ASSERT_OK_AND_ASSIGN(auto mount, Start());
  EXPECT_EQ(Word("small"), "hello");
  mount.reset();
  EXPECT_TRUE(fs::is_empty(dir.path()));
}

TEST_P(MountTest, ASecondPassComesFromThePageCacheUnlessThatIsBypassed) {
  ASSERT_OK_AND_ASSIGN(const auto mount, Start());
  std::string bytes(kBigBytes + 1, '\0');
  for (int pass = 0; pass < 2; ++pass) {
    ASSERT_EQ(read(Open("big").get(), bytes.data(), bytes.size()), kBigBytes);
    ASSERT_TRUE(IsPattern({bytes.data(), kBigBytes}, 0));
  }
  utsname kernel = {};
  uname(&kernel);
  const bool bypassed = GetParam() == PageCache::kBypass && strverscmp(kernel.release, "6.6") >= 0;
  EXPECT_EQ(served, bypassed ? 2 * kBigBytes : kBigBytes);
}

INSTANTIATE_TEST_SUITE_P(, MountTest, testing::Values(PageCache::kBypass, PageCache::kUse),
                         [](const auto& info) {
                           return info.param == PageCache::kUse ? "Cached" : "Direct";
                         });

#ifdef PTC_FUSE_AMENDS_INIT
TEST(DirectIoTest, IsTakenOnlyFromAKernelThatOffersToMapSuchFiles) {
  const auto accepts = [](uint32_t flags, uint32_t flags2, size_t body_bytes) {
    const struct {
      fuse_in_header header;
      fuse_init_in body;
    } request = {{.opcode = FUSE_INIT, .unique = 2}, {.flags = flags, .flags2 = flags2}};
    fuse_out_header header = {.unique = 2};
    fuse_init_out body = {};
    std::array<iovec, 2> reply = {{{&header, sizeof(header)}, {&body, sizeof(body)}}};
    DirectIo direct_io(PageCache::kBypass);
    direct_io.NoteRequest(
        {reinterpret_cast<const char*>(&request), sizeof(fuse_in_header) + body_bytes});
    direct_io.AmendReply(absl::MakeSpan(reply));
    EXPECT_EQ(body.flags2 != 0, direct_io.enabled());
    return direct_io.enabled();
  };
  // Linux before 5.17, before 6.6, and since.
  EXPECT_FALSE(accepts(0, 0x1f, offsetof(fuse_init_in, flags2)));
  EXPECT_FALSE(accepts(FUSE_INIT_EXT, 0x0f, sizeof(fuse_init_in)));
  EXPECT_TRUE(accepts(FUSE_INIT_EXT, 0x1f, sizeof(fuse_init_in)));
}
#endif

TEST(InodeTableTest, ANameKeepsItsNumberUntilItIsForgottenOrItsVersionChanges) {
  InodeTable table(DirectoryOf({}));
  const auto look_up = [&](const char* version) {
    return table.Remember(InodeTable::kRoot, "name", {Link{version}, version});
  };
  const uint64_t first = look_up("a");
  EXPECT_EQ(look_up("a"), first);
  EXPECT_NE(look_up("b"), first);
  table.Forget(first, 1);
  EXPECT_EQ(std::get<Link>(table.Find(first)->value).target, "a");
  table.Forget(first, 1);
  EXPECT_NE(look_up("a"), first);
}

}  // namespace
}  // namespace ptc::fuse
