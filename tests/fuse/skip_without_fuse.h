#pragma once

#include <unistd.h>

#include <cstdlib>

#include "gtest/gtest.h"

// In CI the test goes on, and fails with the reason.
#define PTC_SKIP_WITHOUT_FUSE()                                                \
  do {                                                                         \
    if (access("/dev/fuse", R_OK | W_OK) != 0 && std::getenv("CI") == nullptr) \
      GTEST_SKIP() << "cannot open /dev/fuse";                                 \
  } while (false)
