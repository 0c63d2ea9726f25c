#pragma once

#include "cmake/precompiled/gtest.h"
#include "cmake/precompiled/protobuf.h"
