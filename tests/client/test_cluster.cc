#include "tests/client/test_cluster.h"

#include <sys/file.h>

#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"
#include "proto/unique_fd.h"

namespace ptc {

namespace fs = std::filesystem;

TestCluster::TestCluster(int nodes, std::string memory)
    : memory_(std::move(memory)), daemons_(nodes) {
  for (int node = 0; node < nodes; ++node) Start(node);
}

void TestCluster::Start(int node) {
  const std::string dir = dir_.path();
  const std::string name = absl::StrCat("n", node);
  daemons_[node] = std::make_unique<ChildProcess>(
      std::vector<std::string>{
          absl::StrCat(PTC_BIN_DIR, "/ptcd"),
          "--node=" + name,
          absl::StrCat("--dir=", dir, "/", name),
          absl::StrCat("--catalog=sqlite:", dir, "/catalog.db"),
          absl::StrCat("--shm-dir=", dir, "/shm/", name),
          "--memory=" + memory_,
          "--listen=127.0.0.1:0",
          "--mount=none",
      },
      absl::StrCat(dir, "/", name, ".log"));
  const bool settled = Eventually([&] {
    return !daemon(node).Running() ||
           StartCtl("node list --endpoint " + Endpoint(node))->Wait() == 0;
  });
  EXPECT_TRUE(settled && daemon(node).Running()) << name << " did not start";
}

TestCluster::~TestCluster() {
  if (!::testing::Test::HasFailure()) return;
  for (const fs::path& file : fs::directory_iterator(dir_.path())) {
    if (file.extension() != ".log" || fs::is_empty(file)) continue;
    std::cerr << "--- " << file.filename().string() << "\n" << std::ifstream(file).rdbuf();
  }
}

std::string TestCluster::Endpoint(int node) const {
  return absl::StrCat("unix:", dir_.path().string(), "/n", node, "/ptcd.sock");
}

std::unique_ptr<ChildProcess> TestCluster::StartCtl(const std::string& arguments) const {
  std::vector<std::string> command = absl::StrSplit(arguments, ' ');
  command.insert(command.begin(), {"env", "PTC_ENDPOINT=" + Endpoint(0), PTC_BIN_DIR "/ptcctl"});
  return std::make_unique<ChildProcess>(command, dir_.path() / "ptcctl.log");
}

void TestCluster::Ctl(const std::string& arguments) const {
  EXPECT_EQ(StartCtl(arguments)->Wait(), 0) << arguments;
}

void TestCluster::CreateJob(const std::string& mesh, const std::string& devices,
                            const std::string& spec) const {
  const std::string file = dir_.path() / "spec.json";
  std::ofstream(file) << spec;
  Ctl(absl::StrCat("job create job --mesh ", mesh, " --devices ", devices, " --spec ", file));
}

client::Job TestCluster::Attach(int rank, int node) const {
  return client::Job::Attach({.job = "job", .rank = rank, .endpoint = Endpoint(node)}).value();
}

client::Job TestCluster::AttachReader(int node) const {
  return client::Job::Attach({.job = "job", .endpoint = Endpoint(node), .read_only = true}).value();
}

int TestCluster::LentBlocks() const {
  int lent = 0;
  for (const auto& entry : fs::recursive_directory_iterator(dir_.path() / "shm")) {
    const UniqueFd file(open(entry.path().c_str(), O_RDONLY | O_CLOEXEC));
    // A loan is a shared lock. The daemon's own locks are exclusive.
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && flock(file.get(), LOCK_SH | LOCK_NB) == 0) {
      ++lent;
    }
  }
  return lent;
}

int TestCluster::MappedBlocks() const {
  int mapped = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(dir_.path() / "shm") != std::string::npos) ++mapped;
  }
  return mapped;
}

}  // namespace ptc
