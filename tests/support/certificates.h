// Certificates made when a test runs, so that none is checked in and none expires.
#pragma once

#include <string>

namespace vecreduce::test {

// Both in PEM form.
struct Certificate {
  std::string cert;
  std::string key;
};

Certificate NewAuthority(const std::string& name);

// For localhost and 127.0.0.1, as a server or as a client.
Certificate Issue(const Certificate& authority);

}  // namespace vecreduce::test
