#pragma once

#include <stdexcept>
#include <string>

namespace vecreduce::device {

// The one exception of this program. Any allocation, copy or launch can fail and a plan can do
// nothing about it, so the failure goes straight to whoever owns the workspace.
class Error : public std::runtime_error {
 public:
  enum class Kind : unsigned char {
    kOutOfMemory,  // the device is still good
    kRejected,     // it refused one operation, and is still good
    kLost,         // nothing will work until the process restarts
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace vecreduce::device
