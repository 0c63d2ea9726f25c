#include "server/service/call_log.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "server/service/tokens.h"
#include "server/store/store.h"

namespace vecreduce::service {
namespace {

using namespace std::chrono_literals;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Each namespace gets this many lines for its writes, and as many for its refusals, so that a busy
// one hides nothing of the others. Callers without a token count as one more.
constexpr auto kTimePerLine = 20ms;
constexpr int kBurstLines = 500;

constexpr size_t kMaxWaitingLines = 20'000;
constexpr size_t kMaxNamesBytes = 400;

void AddName(absl::string_view name, std::string& names) {
  if (name.empty() || names.size() >= kMaxNamesBytes) return;
  absl::StrAppend(&names, names.empty() ? "" : ",", name.substr(0, kMaxNamesBytes - names.size()));
}

// Without spaces, so that no search for " field=" finds it inside another's value.
std::string Quoted(absl::string_view text) {
  return absl::StrCat("\"", absl::StrReplaceAll(absl::CHexEscape(text), {{" ", "\\x20"}}), "\"");
}

std::string TextOf(const CallLog::Call& call, absl::string_view kind) {
  const Identity& identity = call.caller.identity;
  std::string text = absl::StrCat(kind, ": method=", call.method.descriptor->name(),
                                  " status=", absl::StatusCodeToString(call.code));
  if (identity.access != Access::kNone) {
    absl::StrAppend(
        &text, " namespace=", SpokenName(identity.store != nullptr ? identity.store->name() : ""));
  }
  for (const auto& [field, value] : {std::pair{" name=", &call.subject.names},
                                     {" traceparent=", &identity.traceparent},
                                     {" client=", &call.caller.address}}) {
    if (!value->empty()) absl::StrAppend(&text, field, Quoted(*value));
  }
  absl::StrAppendFormat(&text, " ms=%.3f%s", static_cast<double>(call.elapsed.count()) / 1e6,
                        call.on_stream ? " stream=true" : "");
  return text;
}

// A pipe that nobody reads must keep its last bytes for the lines that the server writes as it
// stops, or it would never stop.
bool HasRoom() {
  pollfd log{.fd = STDERR_FILENO, .events = POLLOUT};
  return poll(&log, 1, /*timeout=*/1000) != 0;
}

}  // namespace

CallLog::CallLog(metrics::Metrics& metrics, bool every_call)
    : every_call_(every_call), writer_([this] { return Write(); }) {
  metrics.AddCounter("vecreduce_log_dropped_total", "Calls that were left out of the log.", {},
                     [dropped = dropped_] { return dropped->load(); });
}

Subject CallLog::SubjectOf(const Message& request) const {
  const google::protobuf::Descriptor& type = *request.GetDescriptor();
  const google::protobuf::Reflection& reflection = *request.GetReflection();
  Subject subject;
  if (const FieldDescriptor* output = type.FindFieldByName("output")) {
    const auto& store =
        static_cast<const v1::Output&>(reflection.GetMessage(request, output)).store();
    for (const auto& entry : store) AddName(entry.second, subject.names);
    subject.stores = !store.empty();
    if (subject.stores || !every_call_) return subject;
  }
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    if (field->is_repeated()) continue;
    if (field->type() == FieldDescriptor::TYPE_STRING &&
        (field->name() == "name" || field->name() == "table")) {
      subject.names.clear();
      AddName(reflection.GetString(request, field), subject.names);
      break;
    }
    if (field->message_type() != v1::Tensor::descriptor()) continue;
    const auto& input = static_cast<const v1::Tensor&>(reflection.GetMessage(request, field));
    AddName(input.name().empty() ? input.table() : input.name(), subject.names);
  }
  return subject;
}

void CallLog::Add(const Call& call) {
  const bool refusal = call.code == absl::StatusCode::kUnauthenticated ||
                       call.code == absl::StatusCode::kPermissionDenied;
  const bool writes = call.method.writes || call.subject.stores;
  if (!every_call_ && !refusal && !writes && !call.method.administers) return;
  if (!spdlog::should_log(refusal ? spdlog::level::warn : spdlog::level::info)) return;

  const std::lock_guard lock(mutex_);
  if (lines_.size() < kMaxWaitingLines && (every_call_ || MayLog(call.caller.identity, refusal))) {
    lines_.push_back({refusal, TextOf(call, refusal ? "refused" : writes ? "write" : "call")});
  } else {
    ++*dropped_;
  }
  if (std::exchange(writer_idle_, false)) writer_.Wake();
}

bool CallLog::MayLog(const Identity& identity, bool refusal) {
  const Clock::Time now = Clock::Steady().Now();
  Clock::Time& paid_until = paid_until_[{identity.store, refusal}];
  if (paid_until >= now + kBurstLines * kTimePerLine) return false;
  paid_until = std::max(paid_until, now) + kTimePerLine;
  return true;
}

Clock::Time CallLog::Write() {
  std::unique_lock lock(mutex_);
  const std::vector<Line> lines = std::exchange(lines_, {});
  writer_idle_ = lines.empty() && *dropped_ == reported_;
  if (writer_idle_) return store::Chore::kWhenWoken;
  lock.unlock();

  auto line = lines.begin();
  for (; line != lines.end() && HasRoom(); ++line) {
    spdlog::log(line->refusal ? spdlog::level::warn : spdlog::level::info, "{}", line->text);
  }
  const int64_t dropped = *dropped_ += lines.end() - line;
  const Clock::Time now = Clock::Steady().Now();
  if (dropped > reported_ && (now >= next_report_ || closing_) && HasRoom()) {
    spdlog::warn("dropped {} calls from the log, since they came too fast",
                 dropped - std::exchange(reported_, dropped));
    next_report_ = now + 1s;
  }
  return now + 10ms;
}

}  // namespace vecreduce::service
