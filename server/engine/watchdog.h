#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/batch/task.h"
#include "server/device/device.h"
#include "server/device/workspace.h"
#include "server/engine/slot.h"

namespace vecreduce::engine {

// Finds the faults that no batch reports: a device that dies while nobody is calling, and a slot
// that is caught inside the driver, where its own timeout cannot fire.
class Watchdog {
 public:
  explicit Watchdog(device::Device& device) : device_(device), probe_(device) {}

  void Watch(const Slot& slot) { watched_.push_back({.slot = &slot}); }

  // Marks the device lost if it is. One thread calls this, several times a second.
  void Check(batch::Clock::time_point now, bool engine_idle);

 private:
  struct Watched {
    const Slot* slot;
    std::optional<int64_t> pulse;
    batch::Clock::time_point since;
  };

  void CheckSlots(batch::Clock::time_point now);
  void Probe();

  device::Device& device_;
  device::Workspace probe_;
  batch::Clock::time_point next_probe_;
  std::vector<Watched> watched_;
};

}  // namespace vecreduce::engine
