#include "tests/daemon/catalog/etcd_cluster.h"

#include <sys/socket.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/catalog/catalog.h"
#include "gtest/gtest.h"
#include "proto/unique_fd.h"
#include <netinet/in.h>

namespace ptc {
namespace {

// The port is not picked again while its socket is in `held`.
std::string FreeEndpoint(std::vector<UniqueFd>& held) {
  const int probe = held.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  EXPECT_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  EXPECT_EQ(getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size), 0);
  return absl::StrCat("127.0.0.1:", ntohs(address.sin_port));
}

}  // namespace

EtcdCluster::EtcdCluster(int members) : processes_(members) {
  std::vector<UniqueFd> held;
  for (int member = 0; member < members; ++member) {
    endpoints_.push_back(FreeEndpoint(held));
    peer_urls_.push_back("http://" + FreeEndpoint(held));
  }
  held.clear();
  for (int member = 0; member < members; ++member) Start(member);
  for (int member = 0; member < members; ++member) {
    const auto catalog = Catalog::Open("etcd://" + endpoints_[member]).value();
    const bool settled =
        Eventually([&] { return !process(member).Running() || catalog->List("").ok(); });
    EXPECT_TRUE(settled && process(member).Running()) << std::ifstream(Log(member)).rdbuf();
  }
}

std::string EtcdCluster::url() const { return "etcd://" + absl::StrJoin(endpoints_, ","); }

void EtcdCluster::Start(int member) {
  std::vector<std::string> peers(peer_urls_.size());
  for (size_t i = 0; i < peers.size(); ++i) peers[i] = absl::StrCat("m", i, "=", peer_urls_[i]);
  processes_[member] = std::make_unique<ChildProcess>(
      std::vector<std::string>{
          "etcd",
          absl::StrCat("--name=m", member),
          absl::StrCat("--data-dir=", dir_.path().string(), "/m", member),
          "--listen-client-urls=http://" + endpoints_[member],
          "--advertise-client-urls=http://" + endpoints_[member],
          "--listen-peer-urls=" + peer_urls_[member],
          "--initial-advertise-peer-urls=" + peer_urls_[member],
          "--initial-cluster=" + absl::StrJoin(peers, ","),
          // A lone member cannot lose an election, so it need not wait long for its first.
          peers.size() == 1 ? "--heartbeat-interval=10" : "--heartbeat-interval=100",
          peers.size() == 1 ? "--election-timeout=100" : "--election-timeout=1000",
      },
      Log(member));
}

std::string EtcdCluster::Log(int member) const {
  return dir_.path() / absl::StrCat("m", member, ".log");
}

}  // namespace ptc
