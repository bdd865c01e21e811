#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "tests/sim/world.h"

namespace ptc::sim {

// Decides the fate of each message between machines. Each has a delay of its own, so they overtake
// each other.
class Network {
 public:
  // The chances for each message.
  struct Noise {
    double loss = 0;
    double delay = 0;
    double duplication = 0;
  };

  explicit Network(World& world) : world_(world) {}

  void set_noise(const Noise& noise) { noise_ = noise; }
  // In one direction. As with TCP, what is sent meanwhile arrives when the cut ends.
  void Cut(const std::string& from, const std::string& to, Instant until);
  // In the past if messages get through both ways.
  Instant CutUntil(const std::string& a, const std::string& b) const;

  // How long a message that is sent now takes. Null if it is lost, which resets its connection.
  std::optional<absl::Duration> Trip(const std::string& from, const std::string& to);
  // Whether a request arrives a second time.
  bool Duplicates();

 private:
  Instant OneWayUntil(const std::string& from, const std::string& to) const;
  bool Strikes(double chance, const char* fault);

  World& world_;
  Noise noise_;
  std::map<std::pair<std::string, std::string>, Instant> cuts_;
};

}  // namespace ptc::sim
