#include "server/ops/reduce_by_key/plan.h"

#include <vector>

#include "kernels/group/partial.h"

namespace vecreduce::ops::by_key {
namespace {

using kernels::Answers;
using kernels::Fold;

// Where a tally writes the aggregate, or null if it does not give it.
void* Answers::* PlaceOf(const Folding& folding, const ReduceByKeyJob& job) {
  const bool weighted = job.weights.has_value();
  // A tally reads weighted integers as doubles, which would lose the deviations of large ones.
  const bool rounds = weighted && job.values.dtype == DType::kInt64;
  switch (folding.fold) {
    case Fold::kSum:
      return weighted && !IsFloat(folding.accumulator) ? nullptr : &Answers::sum;
    case Fold::kMean:
      return &Answers::mean;
    case Fold::kMin:
      return weighted ? nullptr : &Answers::min;
    case Fold::kMax:
      return weighted ? nullptr : &Answers::max;
    case Fold::kCount:
      return &Answers::count;
    case Fold::kVariance:
      return rounds ? nullptr : &Answers::variance;
    case Fold::kStd:
      return rounds ? nullptr : &Answers::std;
    default:
      return nullptr;
  }
}

}  // namespace

void DropFailed(Plans& plans) {
  std::erase_if(plans, [](const Plan& plan) { return !plan.job->ok(); });
}

bool IsTallied(const Aggregate& aggregate, const ReduceByKeyJob& job) {
  return PlaceOf(aggregate.folding, job) != nullptr;
}

bool Emit(Plan& plan, int64_t groups, Batch& batch) {
  ReduceByKeyJob& job = *plan.job;
  if (!plan.results.empty()) return job.ok();
  plan.grouped.segments.groups = groups;
  const auto integers = [&](absl::string_view field, const Shape& shape) {
    return reinterpret_cast<int64_t*>(batch.Emit(job, field, DType::kInt64, shape));
  };
  if (job.grouping == ReduceByKeyJob::Grouping::kKeyColumns) {
    plan.reply_keys = integers("keys", {groups, std::ssize(job.keys)});
  } else if (job.has_keys()) {
    plan.reply_keys = integers("keys", {groups});
  }
  Shape cells = job.values.shape;
  cells[0] = groups;
  for (const Aggregate& aggregate : job.aggregates.list) {
    plan.results.push_back(batch.Emit(job, aggregate.field, aggregate.dtype(),
                                      job.aggregates.ShapeOf(aggregate, cells)));
  }
  plan.counts = integers("counts", job.skip_nan ? cells : Shape{groups});
  if (job.partial) {
    const DType number = plan.grouped.summands.number;
    const int64_t exact = std::ssize(job.partial->exact_cells);
    plan.partial = integers(
        ReduceByKeyJob::Partial::kField,
        exact > 0 ? Shape{exact, kernels::ExactSumWords(number, PartialPass(plan))}
                  : Shape{plan.grouped.cells(), kernels::TallyWords(number, PartialPass(plan))});
  }
  return job.ok();
}

kernels::Pass PartialPass(const Plan& plan) {
  const ReduceByKeyJob::Partial& partial = *plan.job->partial;
  if (partial.centers) return kernels::Pass::kSpread;
  return kernels::FirstPass(plan.grouped.summands, partial.extremes, /*centers=*/false);
}

Passes PassesOf(const Plan& plan) {
  const ReduceByKeyJob& job = *plan.job;
  Passes passes = {.first = job.skip_nan};
  passes.first_answers.overflow = plan.overflow;
  if (job.skip_nan) {
    passes.first_answers.counts = plan.counts;
  } else {
    passes.first_answers.rows = plan.counts;
  }
  for (size_t i = 0; i < job.aggregates.list.size(); ++i) {
    const Folding& folding = job.aggregates.list[i].folding;
    const auto place = PlaceOf(folding, job);
    if (place == nullptr) continue;
    const bool second = place == &Answers::variance || place == &Answers::std;
    passes.first = true;
    passes.extremes |= place == &Answers::min || place == &Answers::max;
    passes.second |= second;
    Answers& answers = second ? passes.second_answers : passes.first_answers;
    answers.*place = plan.results.empty() ? nullptr : plan.results[i];
    answers.ddof = folding.ddof;
  }
  if (job.partial && job.partial->first_tallies()) {
    passes.extremes = job.partial->extremes;
    passes.first_answers.tallies = plan.partial;
    passes.first_answers.tallies_pass = PartialPass(plan);
  }
  return passes;
}

}  // namespace vecreduce::ops::by_key
