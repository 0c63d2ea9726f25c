#include "server/engine/watchdog.h"

#include <chrono>
#include <utility>

#include "server/device/error.h"

namespace vecreduce::engine {

void Watchdog::Check(batch::Clock::time_point now, bool engine_idle) {
  // A CPU kernel may take as long as it likes.
  if (device_.on_gpu()) CheckSlots(now);
  if (engine_idle && now >= next_probe_) {
    next_probe_ = now + std::chrono::seconds(1);
    Probe();
  }
}

void Watchdog::CheckSlots(batch::Clock::time_point now) {
  for (Watched& watched : watched_) {
    const std::optional<int64_t> pulse = watched.slot->pulse();
    if (std::exchange(watched.pulse, pulse) != pulse || !pulse.has_value()) {
      watched.since = now;
    } else if ((now - watched.since) / 2 > device_.options().stuck_timeout) {
      device_.MarkLost("a batch is stuck inside the driver");
    }
  }
}

void Watchdog::Probe() {
  try {
    probe_.Wait();
  } catch (const device::Error& error) {
    if (error.kind() == device::Error::Kind::kLost) device_.MarkLost(error.what());
  }
}

}  // namespace vecreduce::engine
