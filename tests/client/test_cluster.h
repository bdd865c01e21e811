#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/cpp/job.h"
#include "tests/child_process.h"
#include "tests/temp_dir.h"

namespace ptc {

// Real daemons n0, n1, ... on one SQLite catalog.
class TestCluster {
 public:
  // Returns once all serve; fails the test if one does not.
  explicit TestCluster(int nodes, std::string memory = "256MiB");
  // Shows the logs if the test has failed.
  ~TestCluster();

  // Again, after it has exited.
  void Start(int node);

  std::string Endpoint(int node) const;
  ChildProcess& daemon(int node) { return *daemons_[node]; }

  // Starts ptcctl with these space-separated arguments.
  std::unique_ptr<ChildProcess> StartCtl(const std::string& arguments) const;
  // Runs it, and fails the test if it fails.
  void Ctl(const std::string& arguments) const;
  // Creates the job "job".
  void CreateJob(const std::string& mesh, const std::string& devices,
                 const std::string& spec = "{}") const;
  client::Job Attach(int rank, int node) const;
  client::Job AttachReader(int node) const;

  // How many of the arenas' files a worker has locked, and how many this process has mapped.
  int LentBlocks() const;
  int MappedBlocks() const;

 private:
  TempDir dir_;
  std::string memory_;
  std::vector<std::unique_ptr<ChildProcess>> daemons_;
};

}  // namespace ptc
