#pragma once

#include <string>

namespace ptc {

class Arena;
class DurableSource;
class JobCatalog;
class Membership;
class Monitor;
class Peers;
class Transport;

// What the code for jobs uses of its daemon. All of it outlives the jobs.
struct Node {
  std::string name;
  Membership& membership;
  JobCatalog& catalog;
  Arena& arena;
  Peers& peers;
  Transport& transport;
  // Set before the node joins the cluster.
  DurableSource* durable = nullptr;
  Monitor* monitor = nullptr;
};

}  // namespace ptc
