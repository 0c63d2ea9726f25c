#include "server/program/logging.h"

#include <array>
#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "google/protobuf/stubs/common.h"
#include "grpc/support/log.h"
#include "server/grpc/serialization.h"
#include "spdlog/sinks/stdout_sinks.h"
#include "spdlog/spdlog.h"

#ifdef VECREDUCE_ABSL_LOG
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#endif

namespace vecreduce {
namespace {

class LineFormatter final : public spdlog::formatter {
 public:
  explicit LineFormatter(LogFormat format) : format_(format) {}

  void format(const spdlog::details::log_msg& record, spdlog::memory_buf_t& out) override {
    const std::string time = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(record.time),
                                              absl::UTCTimeZone());
    const char* const level = spdlog::level::to_string_view(record.level).data();
    const std::string text = rpc::Presentable({record.payload.data(), record.payload.size()});
    const std::string line =
        format_ == LogFormat::kText
            ? absl::StrCat(time, " ", level, " ", text, "\n")
            : absl::StrCat(R"({"time":")", time, R"(","level":")", level, R"(","message":")",
                           absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"}\n");
    out.append(line.data(), line.data() + line.size());
  }

  std::unique_ptr<formatter> clone() const override {
    return std::make_unique<LineFormatter>(format_);
  }

 private:
  const LogFormat format_;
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

void SetUpLogging(LogFormat format, LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  auto logger =
      std::make_shared<spdlog::logger>("", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_formatter(std::make_unique<LineFormatter>(format));
  logger->set_level(kLevels.at(static_cast<size_t>(level)));
  spdlog::set_default_logger(std::move(logger));
  CaptureLibraryLogs();
}

}  // namespace vecreduce
