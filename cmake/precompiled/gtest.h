#pragma once

#include <filesystem>
#include <future>
#include <random>

#include "cmake/precompiled/base.h"
#include "gmock/gmock.h"
