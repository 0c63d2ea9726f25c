#pragma once

#include <optional>
#include <string>

#include "tools/load/driver.h"
#include "tools/load/scrape.h"
#include "tools/load/tally.h"

namespace vecreduce::load {

struct Report {
  std::string operation;
  DriverOptions options;
  double seconds = 0;
  Tally tally;
  Scrape server;  // what its metrics gained in that time; empty if they were not read
};

std::string AsTable(const Report& report);
// One line. A figure that could not be measured is null.
std::string AsJson(const Report& report);

}  // namespace vecreduce::load
