// What a batch does for its jobs' tables before and after its plan, so that no plan has to.
#pragma once

#include <span>

#include "server/engine/batch.h"

namespace vecreduce::engine {

// Sets View::rows, and enqueues the lookups of whole views: the plan may end the batch's lease.
void OpenViews(std::span<ops::Job* const> jobs, ops::Batch& batch);

// Enqueues the lookups of what the plan has found, in one launch. Lists of text take a wait and a
// second launch.
void StartLookups(std::span<ops::Job* const> jobs, ops::Batch& batch);

// After the download: fails the jobs whose replies their texts take past a limit.
void FinishLookups(std::span<ops::Job* const> jobs, ops::Batch& batch);

}  // namespace vecreduce::engine
