#pragma once

#include "cmake/precompiled/protobuf.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/grpcpp.h"
