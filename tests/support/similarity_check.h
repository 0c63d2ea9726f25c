// Checks Similarity's replies against a brute force in extended precision.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "base/dtype.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test {

inline constexpr v1::Metric kMetrics[] = {v1::METRIC_COSINE, v1::METRIC_DOT, v1::METRIC_EUCLIDEAN,
                                          v1::METRIC_SQUARED_EUCLIDEAN};

DType ScoreDTypeOf(const v1::Tensor& corpus);

// With every INT64 exact.
std::vector<long double> ToLongDoubles(const v1::Tensor& tensor);

v1::SimilarityRequest SimilarityOf(const v1::Tensor& queries, const v1::Tensor& corpus,
                                   v1::Metric metric = v1::METRIC_COSINE);

// The same request with each of its tensors resident on the shared server.
v1::SimilarityRequest AllResident(v1::SimilarityRequest request);

// Asks the shared server for the score of every query with every row, and checks those against the
// brute force, within the promised accuracy. They determine the reply to `request` bit for bit,
// which must come back both as it is and with all its tensors resident.
testing::AssertionResult AnswersRight(const v1::SimilarityRequest& request);

// The same for searches too large for the brute force, which takes the server's scores as right.
// Only the corpus is made resident, and only if `resident`.
testing::AssertionResult RanksRight(const v1::SimilarityRequest& request, bool resident = true);

testing::AssertionResult SameReply(const v1::SimilarityResponse& actual,
                                   const v1::SimilarityResponse& expected);

}  // namespace vecreduce::test
