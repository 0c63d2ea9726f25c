#pragma once

#include "cmake/precompiled/base.h"
#include "vecreduce/v1/reduction.pb.h"
