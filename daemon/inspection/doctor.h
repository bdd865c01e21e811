// Checks a node's set-up and its cluster's jobs, for `ptcctl doctor`.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "daemon/node/job_table.h"
#include "ptc/v1/inspection.pb.h"

namespace ptc {

// How a daemon was started, and what came of it.
struct Setup {
  // Empty if there is none; then `mount_failure` says why, unless the user wanted none.
  std::filesystem::path mount;
  absl::Status mount_failure;
  std::filesystem::path shm_dir;
  std::string catalog;
  std::filesystem::path tls_dir;
  std::filesystem::path etcd_tls_dir;
  bool insecure = false;
  // OK if rescales use NCCL; Cancelled if it was not tried.
  absl::Status nccl;
};

// Takes about a fifth of a second for each of up to 16 peers, and seconds for a silent one.
v1::DiagnoseReply Diagnose(JobTable& jobs, const Setup& setup);

}  // namespace ptc
