// Builds ReduceByKey requests, and checks their replies against plain loops.
#pragma once

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "tests/support/test_server.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test::by_key {

using Request = v1::ReduceByKeyRequest;

// Each asks for raw replies.
Request Of(const v1::Tensor& values);
Request ByKeys(const v1::Tensor& values, const std::vector<int64_t>& keys,
               DType dtype = DType::kInt64);
Request ByColumns(const v1::Tensor& values, const std::vector<std::vector<int64_t>>& columns);
Request ByRuns(const v1::Tensor& values, const std::vector<int64_t>& keys);
Request ByOffsets(const v1::Tensor& values, const std::vector<int64_t>& offsets);
Request BySize(const v1::Tensor& values, int64_t size);

// Each way to describe groups, with empty ones where it can have them.
std::vector<Request> EachGrouping(const v1::Tensor& values, int64_t groups);

std::vector<v1::Op> EveryOp();

// Sets `op` for one operator and `ops` for more, and some quantiles if they are needed.
Request With(const std::vector<v1::Op>& ops, Request request);

// The request's tensors carry their elements.
void ExpectRight(const Request& request, const Reply<Request>& reply);

// These call the shared server, and ExpectRight.
void Check(const Request& request);
void CheckTogether(const std::vector<Request>& requests);
double LaunchesFor(const std::vector<Request>& requests);

}  // namespace vecreduce::test::by_key
