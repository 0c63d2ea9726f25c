// vecreduce-server as a process: flags, logs, signals and exit status.
#pragma once

#include "server/program/server.h"

namespace vecreduce {

inline constexpr int kExitFailure = 1;  // did not start, or did not stop in time
inline constexpr int kExitDeviceLost = 3;

// Serves until SIGTERM or SIGINT, and returns the exit status. Call it before starting any thread.
int RunProgram(int argc, char** argv, Server::Hooks hooks = {});

}  // namespace vecreduce
