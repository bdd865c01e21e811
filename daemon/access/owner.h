#pragma once

#include "daemon/access/credentials.h"
#include "ptc/v1/records.pb.h"

namespace ptc {

// The user with whose rights a job's files are used.
inline Credentials OwnerOf(const v1::JobRecord& job) {
  return {job.owner_uid(), {job.owner_gids().begin(), job.owner_gids().end()}};
}

}  // namespace ptc
