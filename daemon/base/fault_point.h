// Named places at which a test can hold the daemon, so that a fault lands exactly there.
#pragma once

namespace ptc {

// Tells the runtime, for the simulation. Otherwise it does nothing unless the daemon was started
// with PTC_FAULT_POINTS set to a folder. Then it uses these files there, which outlive the daemon:
//
//   NAME.hits   Grows by one byte at each call.
//   NAME.armed  Made by the test. The next call renames it to NAME.held.
//   NAME.held   Every call blocks for as long as this exists.
//
// Thread-safe. tests/cluster/fault_points.py is the other side.
void FaultPoint(const char* name);

}  // namespace ptc
