#include "daemon/base/log.h"

#include "nlohmann/json.hpp"
#include "proto/printable.h"
#include "spdlog/pattern_formatter.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace ptc {
namespace {

class PrintableMessage : public spdlog::custom_flag_formatter {
 public:
  explicit PrintableMessage(bool json) : json_(json) {}

  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    std::string text = Printable({message.payload.data(), message.payload.size()});
    if (json_) {
      text = nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    }
    line.append(text.data(), text.data() + text.size());
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<PrintableMessage>(json_);
  }

 private:
  bool json_;
};

}  // namespace

void StartLog(bool json, const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("ptcd"));
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<PrintableMessage>('*', json).set_pattern(
      json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l","message":%*})"
           : "%Y-%m-%d %H:%M:%S.%e %^%l%$ %*");
  spdlog::set_level(spdlog::level::from_str(level));
  spdlog::set_formatter(std::move(formatter));
}

}  // namespace ptc
