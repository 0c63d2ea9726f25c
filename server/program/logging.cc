#include "server/program/logging.h"

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "absl/strings/str_replace.h"
#include "google/protobuf/message.h"
#include "google/protobuf/stubs/common.h"
#include "grpc/support/log.h"
#include "server/service/presentable.h"
#include "spdlog/pattern_formatter.h"
#include "spdlog/sinks/stdout_sinks.h"
#include "spdlog/spdlog.h"

#ifdef VECREDUCE_ABSL_LOG
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#endif

namespace vecreduce {
namespace {

// A record's text, in a form that can neither end its line nor, in JSON, its string.
class SafeText final : public spdlog::custom_flag_formatter {
 public:
  explicit SafeText(bool json) : json_(json) {}

  void format(const spdlog::details::log_msg& record, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    std::string text = service::Presentable({record.payload.data(), record.payload.size()});
    if (json_) absl::StrReplaceAll({{"\\", "\\\\"}, {"\"", "\\\""}}, &text);
    out.append(text.data(), text.data() + text.size());
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<SafeText>(json_);
  }

 private:
  const bool json_;
};

// Callers can cause these at will, with a failed handshake or a malformed string. So only one in
// ten seconds is a warning.
void LogFromLibrary(bool error, const std::string& text) {
  using Clock = std::chrono::steady_clock;
  static std::atomic<Clock::time_point> quiet_until = Clock::time_point::min();
  const auto now = Clock::now();
  const bool loud = error && now >= quiet_until.load();
  if (loud) quiet_until = now + std::chrono::seconds(10);
  spdlog::log(loud ? spdlog::level::warn : spdlog::level::debug, "grpc: {}", text);
}

#ifdef VECREDUCE_ABSL_LOG

class LibrarySink final : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    LogFromLibrary(entry.log_severity() >= absl::LogSeverity::kError,
                   std::string(entry.text_message()));
  }
};

void CaptureLibraryLogs() {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new LibrarySink);
}

#else

void CaptureLibraryLogs() {
  gpr_set_log_function([](gpr_log_func_args* record) {
    LogFromLibrary(record->severity == GPR_LOG_SEVERITY_ERROR, record->message);
  });
#if GOOGLE_PROTOBUF_VERSION < 4022000
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel level, const char*, int, const std::string& text) {
        LogFromLibrary(level >= google::protobuf::LOGLEVEL_ERROR, text);
      });
#endif
}

#endif

}  // namespace

void SetUpLogging(bool json, const std::string& level) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<SafeText>('*', json).set_pattern(
      json ? R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","message":"%*"})" : "%Y-%m-%dT%T.%eZ %l %*");
  spdlog::set_default_logger(spdlog::stderr_logger_mt("vecreduce"));
  spdlog::set_formatter(std::move(formatter));
  spdlog::set_level(spdlog::level::from_str(level));
  CaptureLibraryLogs();
}

}  // namespace vecreduce
