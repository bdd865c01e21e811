#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/child_process.h"
#include "tests/temp_dir.h"

namespace ptc {

// Real etcd members on loopback.
class EtcdCluster {
 public:
  // Returns once each member serves; fails the test if one does not.
  explicit EtcdCluster(int members);

  const std::vector<std::string>& endpoints() const { return endpoints_; }
  std::string url() const;

  ChildProcess& process(int member) { return *processes_[member]; }
  void Kill(int member) { processes_[member].reset(); }
  // Starts a killed member again, with its data. Does not wait.
  void Start(int member);

 private:
  std::string Log(int member) const;

  TempDir dir_;
  std::vector<std::string> endpoints_;
  std::vector<std::string> peer_urls_;
  std::vector<std::unique_ptr<ChildProcess>> processes_;
};

}  // namespace ptc
