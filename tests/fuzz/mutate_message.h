#pragma once

#include <random>

#include "google/protobuf/message.h"

namespace vecreduce::test {

// Changes one field, at any depth. Changing bytes seldom does that: it breaks the lengths of the
// messages around the field.
void MutateOneField(google::protobuf::Message& message, std::mt19937_64& random);

}  // namespace vecreduce::test
