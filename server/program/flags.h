#pragma once

#include <string>

#include "server/program/logging.h"
#include "server/program/options.h"

namespace vecreduce {

struct CommandLine {
  ServerOptions options;
  LogFormat log_format;
  LogLevel log_level;
  std::string probe;
};

// Ends the process after --help or --version, and with one line of error on what it cannot parse.
CommandLine ParseCommandLine(int argc, char** argv);

}  // namespace vecreduce
