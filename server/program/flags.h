#pragma once

#include <string>

#include "server/program/options.h"

namespace vecreduce {

struct CommandLine {
  ServerOptions options;
  bool json_logs;
  std::string log_level;
  std::string probe;
  bool stop_with_stdin;
  std::string copy_from;
  bool cpu_avx512;  // holds for the whole process
};

// Ends the process after --help or --version, and with one line of error on what it cannot parse.
CommandLine ParseCommandLine(int argc, char** argv);

}  // namespace vecreduce
