#pragma once

#include <string>

#include "server/device/device.h"
#include "server/engine/engine.h"
#include "server/engine/limits.h"
#include "server/store/namespaces.h"

namespace vecreduce::service {

struct Options {
  device::DeviceOptions device;
  store::Options store;  // but for max_resident_bytes, which comes from `limits`
  engine::EngineOptions engine;
  Limits limits;
  std::string token_file;   // empty: anyone may do anything, in the default namespace
  bool log_calls = false;   // writes and refusals of access,
  bool access_log = false;  // or all
};

}  // namespace vecreduce::service
