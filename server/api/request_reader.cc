#include "server/api/request_reader.h"

#include <algorithm>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "server/store/store.h"

namespace vecreduce::api {
namespace {

absl::Status ReadAxis(int32_t axis, ops::Vectors& vectors) {
  const int rank = vectors.input.rank();
  if (axis < -rank || axis >= rank) {
    return Invalid("along.axis is %d; for an input shaped %s it must be from %d to %d", axis,
                   ToString(vectors.input.shape), -rank, rank - 1);
  }
  vectors.axis = axis < 0 ? axis + rank : axis;
  return absl::OkStatus();
}

// Gives the weights the input's rank. Those with fewer axes end at the vectors' axis if they fit
// there, and otherwise at the last, as in NumPy. A column's length varies with its table, so what
// happens to fit it decides nothing.
absl::Status AlignWeights(ops::Vectors& vectors) {
  const Shape& input = vectors.input.shape;
  Shape& given = vectors.weights->shape;
  const int rank = vectors.input.rank();
  const bool of_table = vectors.input.column != nullptr && given.size() == 1;
  const bool for_each_row = of_table && vectors.weights->column != nullptr;
  const int first = for_each_row ? 1 : vectors.axis.value_or(rank - 1) + 1;
  for (const int end : {first, of_table ? first : rank}) {
    if (std::ssize(given) > end) continue;
    Shape aligned(rank, 1);
    std::copy_backward(given.begin(), given.end(), aligned.begin() + end);
    if (!std::ranges::equal(aligned, input, [](int64_t a, int64_t b) { return a == 1 || a == b; }))
      continue;
    given = aligned;
    return absl::OkStatus();
  }
  if (of_table && first < rank) {
    return Invalid(
        "weights has the shape %s, for %d rows of a table; for one weight to each element of a "
        "row, shape it [1, %d]",
        ToString(given), input[0], input[1]);
  }
  const bool two_ways = vectors.axis && rank > 1;
  return absl::InvalidArgumentError(absl::StrCat(
      "weights has the shape ", ToString(given), "; it must broadcast to ", ToString(input),
      ", the shape of input",
      two_ways ? absl::StrCat(", or end at the axis, as [", vectors.length(), "] does") : ""));
}

absl::Status NoSuchField(const std::string& key, const ops::Fields& fields) {
  constexpr size_t kQuotedCharacters = 64;
  const auto append_name = [](std::string* out, const ops::Field& field) {
    absl::StrAppend(out, field.name);
  };
  return absl::InvalidArgumentError(absl::StrCat(
      "output.store names the field \"", absl::CHexEscape(key.substr(0, kQuotedCharacters)),
      "\", which this reply lacks; it has ", absl::StrJoin(fields, ", ", append_name)));
}

// Without those that values from a table stand in for.
ops::Fields Storable(ops::Fields fields, const ops::Job& job) {
  for (const auto& view : job.views) {
    for (const table::Lookup& lookup : view->lookups) {
      const auto source = std::ranges::find(fields, lookup.source, &ops::Field::name);
      if (lookup.replaces_source && source != fields.end()) fields.erase(source);
    }
  }
  return fields;
}

absl::Status ReadStore(const v1::Output& output, const ops::Fields& fields,
                       const DecodeContext& context, ops::OutputOptions& options) {
  for (const auto& [field, columns] : output.columns()) {
    if (!output.store().contains(field)) {
      return Invalid(
          "output.columns has a field that output.store lacks; it names the columns of stored "
          "results");
    }
    options.labels[field].columns.assign(columns.names().begin(), columns.names().end());
  }
  if (output.store().empty()) {
    if (!output.has_ttl() && output.write_id().empty()) return absl::OkStatus();
    return Invalid("output.%s is set without output.store; it applies only to stored results",
                   output.has_ttl() ? "ttl" : "write_id");
  }
  if (!context.may_write) {
    return absl::PermissionDeniedError("output.store needs a write token, and this one only reads");
  }
  if (output.has_ttl()) {
    VR_ASSIGN_OR_RETURN(options.ttl, DecodeTtl(output.ttl(), "output.ttl"));
  }
  VR_RETURN_IF_ERROR(store::CheckWriteId("output.write_id", output.write_id()));
  options.write_id = output.write_id();
  for (const auto& entry : output.store()) {
    const std::string& field = entry.first;
    const std::string& name = entry.second;
    if (std::ranges::none_of(fields, [&](const ops::Field& f) { return f.name == field; })) {
      return NoSuchField(field, fields);
    }
    VR_RETURN_IF_ERROR(store::CheckName(absl::StrCat("output.store[\"", field, "\"]"), name));
    if (std::ranges::any_of(options.store, [&](const auto& kept) { return kept.second == name; })) {
      return Invalid("output.store uses the name \"%s\" twice; give each field its own", name);
    }
    const store::Change change{
        .name = name, .verb = store::Verb::kStore, .columns = options.labels[field].columns};
    VR_RETURN_IF_ERROR(context.store.Check(change).status());
    options.store.emplace_back(field, name);
  }
  return absl::OkStatus();
}

bool IsStored(const ops::Field& field, const ops::OutputOptions& options) {
  return std::ranges::any_of(options.store,
                             [&](const auto& kept) { return kept.first == field.name; });
}

// How much of `limit` the reply's elements may take. The exact size is known only once the reply
// is encoded, which is too late to refuse a call that has stored something. Such a call therefore
// leaves room for the longest encoding.
int64_t RoomForElements(const ops::Fields& fields, const ops::OutputOptions& options,
                        int64_t limit) {
  if (options.store.empty()) return limit;
  constexpr int64_t kEnvelopeBytes = 20;  // a stream's id, tag and length
  constexpr int64_t kFieldBytes = 64;     // tags, lengths, a map's key, the dtype and the shape
  int64_t room = limit - kEnvelopeBytes - (std::ssize(fields) * kFieldBytes);
  constexpr int64_t kVersionBytes = 11;
  for (const auto& [field, name] : options.store) room -= std::ssize(name) + kVersionBytes;
  const bool lists_integers = !options.raw && std::ranges::any_of(fields, [&](const auto& field) {
    return !IsFloat(field.dtype) && !IsStored(field, options);
  });
  // They count as 8 bytes each, and a negative one takes 10.
  return lists_integers && room > 0 ? room - ((room + 4) / 5) : room;
}

// Adds the memory that the results take to the job's, if they are within the limits. Stored ones
// count against --max_resident_bytes instead.
absl::Status CountResults(const ops::Fields& fields, const DecodeContext& context, ops::Job& job) {
  const ops::OutputOptions& options = job.output;
  int64_t replied = 0;
  int64_t stored = 0;
  for (const ops::Field& field : fields) {
    const int64_t bytes = field.elements * SizeOf(field.dtype);
    if (IsStored(field, options)) {
      stored += bytes;
    } else {
      job.bytes += bytes;
      job.encoding_bytes += options.EncodingBytes(field.dtype, field.elements);
      replied += options.ReplyBytes(field.dtype, field.elements);
    }
  }
  if (replied > options.max_reply_bytes) {
    const bool by_stream = context.max_reply_bytes < context.limits.max_message_bytes;
    const std::string room =
        options.store.empty()
            ? ""
            : absl::StrCat(", of which a call that stores has ",
                           std::max<int64_t>(options.max_reply_bytes, 0), " for elements");
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the reply would take %d bytes, and %s is %d%s; ask for less at a time, or keep the result "
        "on the server with output.store",
        replied, by_stream ? "the call's max_reply_bytes" : "--max_message_bytes",
        context.max_reply_bytes, room));
  }
  if (stored > 0 && stored > context.store.max_resident_bytes()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("output.store would keep %d bytes, and --max_resident_bytes is %d", stored,
                        context.store.max_resident_bytes()));
  }
  return absl::OkStatus();
}

// No operation does more than take each element with each other one. Rows without elements, a
// `take` that repeats rows, and a huge k or num_groups could ask for far more in a few bytes.
absl::Status CheckWork(double steps, const ops::Fields& fields, int64_t data) {
  constexpr int64_t kLeastData = 1 << 14;
  for (const ops::Field& field : fields) {
    steps = std::max(steps, static_cast<double>(field.elements));
  }
  const auto counted = static_cast<double>(std::max(data, kLeastData));
  if (steps <= counted * counted) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the call would take %.3g steps, and its %d elements of data allow %.3g; ask for fewer "
      "results, rows without elements or repeated rows at a time",
      steps, data, counted * counted));
}

}  // namespace

absl::StatusOr<ops::Operand> RequestReader::Integers(const v1::Tensor& tensor,
                                                     absl::string_view field) {
  VR_ASSIGN_OR_RETURN(ops::Operand operand, Tensor(tensor, field, Takes::kNumbers, DType::kInt64));
  if (!IsFloat(operand.dtype)) return operand;
  return Invalid("%s is %s; it must be of an integer dtype, such as a list of ints", field,
                 NameOf(operand.dtype));
}

absl::StatusOr<ops::Operand> RequestReader::IntegerVector(const v1::Tensor& tensor,
                                                          absl::string_view field) {
  VR_ASSIGN_OR_RETURN(ops::Operand operand, Integers(tensor, field));
  VR_RETURN_IF_ERROR(RequireVector(operand));
  return operand;
}

absl::StatusOr<ops::Operand> RequestReader::Offsets(const v1::Tensor& tensor,
                                                    absl::string_view field) {
  VR_ASSIGN_OR_RETURN(ops::Operand operand, IntegerVector(tensor, field));
  if (operand.elements() > 0) return operand;
  return Invalid("%s is empty; it needs one entry more than there are groups, starting with 0",
                 field);
}

absl::StatusOr<ops::Operand> RequestReader::Tensor(const v1::Tensor& tensor,
                                                   absl::string_view field, Takes takes,
                                                   DType if_empty) {
  // What protobuf hands out for a field that is not set.
  if (&tensor == &v1::Tensor::default_instance()) {
    return Invalid("%s is missing; give it elements, or the name of a resident tensor", field);
  }
  if (IsColumn(tensor)) {
    if (!columns_) {
      return Invalid("%s is a column of a table, which only the computing calls take", field);
    }
    VR_ASSIGN_OR_RETURN(ops::Operand column, columns_->Read(tensor, field, takes));
    data_ += column.elements();
    return column;
  }
  if (tensor.name().empty()) {
    VR_ASSIGN_OR_RETURN(ops::Operand sent, DecodeSent(tensor, field, if_empty));
    sent_bytes_ += sent.bytes();
    data_ += sent.elements();
    return sent;
  }
  VR_ASSIGN_OR_RETURN(store::Pin stored, Pin(tensor.name(), field));
  if (tensor.version() != 0) {  // and again once rows cannot be overwritten
    VR_RETURN_IF_ERROR(
        store::CheckVersion(absl::StrCat(field, ".version"), tensor.version(), stored->number));
    versions_.emplace_back(stored, tensor.version());
  }
  std::shared_ptr<const ops::Operand> take;
  if (tensor.has_take()) {
    VR_ASSIGN_OR_RETURN(ops::Operand rows,
                        IntegerVector(tensor.take(), absl::StrCat(field, ".take")));
    take = std::make_shared<const ops::Operand>(std::move(rows));
  }
  VR_ASSIGN_OR_RETURN(ops::Operand view,
                      DecodeView(tensor, field, std::move(stored), std::move(take)));
  data_ += std::min(view.elements(), ElementsOf(view.resident->shape));
  steps_ = std::max(steps_, static_cast<double>(view.elements()));
  return view;
}

absl::StatusOr<ops::Operand> RequestReader::WholeColumn(const v1::Tensor& tensor,
                                                        absl::string_view field,
                                                        const v1::Tensor* mask) {
  VR_ASSIGN_OR_RETURN(ops::Operand column, columns_->ReadWhole(tensor, field, mask));
  data_ += column.elements();
  return column;
}

absl::StatusOr<RequestReader::Keys> RequestReader::KeyVector(const v1::Tensor& tensor,
                                                             absl::string_view field) {
  Keys keys;
  if (!IsColumn(tensor)) {
    VR_ASSIGN_OR_RETURN(keys.operand, IntegerVector(tensor, field));
    return keys;
  }
  VR_ASSIGN_OR_RETURN(keys.operand, Tensor(tensor, field, Takes::kAnything));
  VR_RETURN_IF_ERROR(CheckGroups(*keys.operand.column, field));
  if (keys.operand.column->type != table::Type::kText) return keys;
  VR_ASSIGN_OR_RETURN(keys.order, RankTexts(keys.operand, context_));
  sent_bytes_ += std::ssize(keys.operand.sent);
  return keys;
}

void RequestReader::Compares(int64_t m, int64_t n, int64_t width) {
  steps_ = std::max(steps_, static_cast<double>(m) * static_cast<double>(n) *
                                static_cast<double>(std::max<int64_t>(width, 1)));
}

void RequestReader::Mirrors(absl::string_view field, const ops::Operand& input) {
  mirror_ = field;
  mirrored_ = &input;
}

void RequestReader::PassLabelsOn(ops::OutputOptions& options) const {
  if (mirrored_ == nullptr || !mirrored_->resident || mirrored_->column_major ||
      mirrored_->column != nullptr) {
    return;
  }
  const Shape& seen = mirrored_->shape;
  const Shape& stored = mirrored_->resident->shape;
  if (!std::equal(seen.begin() + 1, seen.end(), stored.begin() + 1, stored.end())) return;
  const Pinned& source = *std::ranges::find(pins_, mirrored_->resident, &Pinned::pin);
  for (const auto& [field, name] : options.store) {
    if (field != mirror_) continue;
    ops::Labels& labels = options.labels[field];
    if (source.columns && labels.columns.empty()) labels.columns = *source.columns;
    labels.keeps_rows = name == source.name && !mirrored_->take && seen == stored;
  }
}

absl::StatusOr<store::Pin> RequestReader::Pin(absl::string_view name, absl::string_view field) {
  for (const Pinned& pinned : pins_) {
    if (pinned.name == name) return pinned.pin;
  }
  store::Entry entry = context_.store.FindEntry(name);
  if (entry.absence) return entry.absence->why;
  if (entry.version == nullptr) {
    VR_RETURN_IF_ERROR(store::CheckName(absl::StrCat(field, ".name"), name));
    return absl::NotFoundError(absl::StrCat(
        field, ".name is \"", name,
        "\", and this server has no such tensor; Put it first, or see List for those it has"));
  }
  pins_.push_back({name, std::move(entry.version), std::move(entry.columns)});
  return pins_.back().pin;
}

absl::StatusOr<ops::Vectors> RequestReader::Vectors(const v1::Tensor& input, Takes takes,
                                                    const v1::Along& along,
                                                    const v1::Tensor* weights) {
  ops::Vectors vectors;
  VR_ASSIGN_OR_RETURN(vectors.input, Tensor(input, "input", takes));
  if (along.kind_case() == v1::Along::kOffsets) {
    if (vectors.input.rank() != 1) {
      return Invalid("input has the shape %s; with along.offsets it must have one dimension",
                     ToString(vectors.input.shape));
    }
    VR_ASSIGN_OR_RETURN(vectors.offsets, Offsets(along.offsets(), "along.offsets"));
  } else if (along.kind_case() != v1::Along::kAll) {
    VR_RETURN_IF_ERROR(
        ReadAxis(along.kind_case() == v1::Along::kAxis ? along.axis() : -1, vectors));
  } else if (!along.all()) {
    return Invalid("along.all is false; set it to true, or leave along out for the last axis");
  }
  if (weights != nullptr) {
    VR_ASSIGN_OR_RETURN(vectors.weights, Tensor(*weights, "weights"));
    VR_RETURN_IF_ERROR(AlignWeights(vectors));
  }
  return vectors;
}

Decoded RequestReader::Finish(std::unique_ptr<ops::Job> job, const v1::Output& output) {
  job->demand = job->Describe();
  if (columns_) VR_RETURN_IF_ERROR(columns_->Finish(*job));
  const ops::Fields fields = job->ReplyFields();
  job->output.raw = output.raw();
  VR_RETURN_IF_ERROR(ReadStore(output, Storable(fields, *job), context_, job->output));
  PassLabelsOn(job->output);
  job->output.max_reply_bytes = RoomForElements(fields, job->output, context_.max_reply_bytes);
  VR_RETURN_IF_ERROR(CountResults(fields, context_, *job));
  VR_RETURN_IF_ERROR(CheckWork(steps_, fields, data_));

  job->pins.reserve(pins_.size());
  for (Pinned& pinned : pins_) job->pins.push_back(std::move(pinned.pin));
  pins_.clear();
  job->versions = std::move(versions_);
  job->bytes += sent_bytes_ + job->demand.scratch_bytes;
  return job;
}

}  // namespace vecreduce::api
