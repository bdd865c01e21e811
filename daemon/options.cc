#include "daemon/options.h"

#include <unistd.h>

#include <array>
#include <iostream>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "proto/default_dir.h"
#include "ptc/devices.h"
#include "ptc/status.h"
#include <arpa/inet.h>

namespace ptc {
namespace {

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

absl::StatusOr<std::string> HostOf(const std::string& flag, const std::string& address) {
  const size_t colon = address.rfind(':');
  int port = -1;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat(flag, " '", address, "' is not HOST:PORT"));
  }
  return address.substr(0, colon);
}

bool IsLoopback(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

std::filesystem::path Absolute(const std::filesystem::path& path) {
  const std::filesystem::path normal = std::filesystem::absolute(path).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

absl::Status FillDefaults(Options& options) {
  PTC_RETURN_IF_ERROR(CheckName("node", options.node));
  if (!options.rack.empty()) PTC_RETURN_IF_ERROR(CheckName("rack", options.rack));
  PTC_ASSIGN_OR_RETURN(const std::string host, HostOf("--listen", options.listen));
  if (!IsLoopback(host) && !options.insecure) {
    return absl::InvalidArgumentError(
        absl::StrCat("--listen ", options.listen,
                     " is not a loopback address, and traffic to it would be in the clear; pass "
                     "--insecure if the network is trusted"));
  }
  if (options.advertise.empty()) {
    options.advertise = (host == "0.0.0.0" || host == "[::]" ? HostName() : host) + ":0";
  }
  PTC_RETURN_IF_ERROR(HostOf("--advertise", options.advertise).status());

  if (options.dir.empty() || options.shm_dir.empty()) {
    return absl::InvalidArgumentError("--dir and --shm-dir cannot be empty");
  }
  options.dir = Absolute(options.dir);
  options.shm_dir = Absolute(options.shm_dir);
  if (options.catalog.empty()) options.catalog = "sqlite:" + (options.dir / "catalog.db").string();
  options.mount_optional = options.mount.empty();
  if (options.mount_optional) options.mount = options.dir / "mnt";
  options.mount = options.mount == "none" ? "" : Absolute(options.mount);
  if (options.data_roots.empty()) options.data_roots = {"."};
  for (std::filesystem::path& root : options.data_roots) root = Absolute(root);

  if (options.memory_bytes == 0) {
    std::error_code error;
    std::filesystem::create_directories(options.shm_dir, error);
    const auto space = std::filesystem::space(options.shm_dir, error);
    if (error) {
      return absl::InvalidArgumentError(
          absl::StrCat("--shm-dir ", options.shm_dir.string(), ": ", error.message()));
    }
    options.memory_bytes = static_cast<int64_t>(space.capacity / 4 * 3);
  }
  return absl::OkStatus();
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options{.node = HostName(), .dir = DefaultDaemonDir()};
  CLI::App app("Keeps the state and data position of training jobs, and moves them between GPUs.",
               "ptcd");
  app.set_version_flag("--version", "ptcd " PTC_VERSION);
  app.add_option("--node", options.node, "Name in the cluster; the host name by default")
      ->type_name("NAME");
  app.add_option("--rack", options.rack, "Spare copies go to other racks where they can")
      ->type_name("LABEL");
  app.add_option("--dir", options.dir, "Own files, among them the socket DIR/ptcd.sock")
      ->type_name("DIR")
      ->default_str(options.dir);
  app.add_option("--listen", options.listen, "For peers and remote callers; port 0 picks one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_option("--advertise", options.advertise, "Where peers reach it, if not at --listen")
      ->type_name("HOST:PORT");
  app.add_option("--catalog", options.catalog,
                 "sqlite:PATH or etcd://HOST:PORT,...; sqlite:DIR/catalog.db by default")
      ->type_name("URL");
  app.add_option("--mount", options.mount, "The FUSE mount point, or none; DIR/mnt by default")
      ->type_name("DIR");
  app.add_option("--shm-dir", options.shm_dir, "Where arenas live, on tmpfs")
      ->type_name("DIR")
      ->default_str(options.shm_dir);
  app.add_option("--memory", options.memory_bytes,
                 "The cap on arenas, such as 8GiB; 3/4 of --shm-dir by default")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{4096}, int64_t{1} << 56).description(""))
      ->type_name("SIZE");
  app.add_option("--data-root", options.data_roots,
                 "Where datasets may be; repeatable; the working folder by default")
      ->type_name("DIR");
  app.add_flag("--insecure", options.insecure, "Accept TCP callers without a token");
  for (CLI::Option* option : app.get_options()) {
    if (option->get_name() != "--data-root") option->take_last();
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (const absl::Status status = FillDefaults(options); !status.ok()) {
    std::cerr << "ptcd: " << status.message() << '\n';
    return 2;
  }
  return options;
}

}  // namespace ptc
