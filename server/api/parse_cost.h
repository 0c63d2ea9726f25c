// What can be learnt of a serialized message without parsing it.
#pragma once

#include <cstdint>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"

namespace vecreduce::api {

struct ParseCost {
  // A bound on the memory that parsing the message and converting its lists will take. It ranges
  // from the serialized size for raw data to 16 times that for `ints`.
  int64_t bytes = 0;
  // Whether it is sure to pass CheckKnown, which takes several times as long to find out.
  bool known = true;
};

// Reads `in` up to its limit, and keeps none of it.
ParseCost ParseCostOf(google::protobuf::io::CodedInputStream& in,
                      const google::protobuf::Descriptor& type);

}  // namespace vecreduce::api
