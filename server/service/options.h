#pragma once

#include <optional>

#include "server/device/device.h"
#include "server/engine/engine.h"
#include "server/engine/limits.h"
#include "server/service/tokens.h"
#include "server/store/store.h"

namespace vecreduce::service {

struct Options {
  device::DeviceOptions device;
  store::Options store;  // but for max_resident_bytes, which comes from `limits`
  engine::EngineOptions engine;
  Limits limits;
  std::optional<Tokens> tokens;  // none: anyone may read and write
};

}  // namespace vecreduce::service
