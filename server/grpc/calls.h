// A Call for each method. Each waits for a client once it is told to Listen, and deletes itself.
#pragma once

#include "server/batch/task.h"
#include "server/grpc/call.h"

namespace vecreduce::rpc {

Call* NewUnaryCall(Lane& lane, batch::Operation operation);
Call* NewStreamCall(Lane& lane);
Call* NewGetInfoCall(Lane& lane);

Call* NewPutCall(Lane& lane);
Call* NewGetCall(Lane& lane);
Call* NewListCall(Lane& lane);
Call* NewDeleteCall(Lane& lane);

}  // namespace vecreduce::rpc
