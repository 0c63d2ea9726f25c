#pragma once

#include <future>
#include <random>

#include "cmake/precompiled/base.h"
#include "gmock/gmock.h"
