#include "tools/load/workload.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "google/protobuf/util/json_util.h"

namespace vecreduce::load {
namespace {

constexpr int64_t kMaxRequests = 64;
constexpr int64_t kMaxBytesOfRequests = int64_t{64} << 20;
constexpr int64_t kMaxSentBytes = int64_t{1} << 30;
constexpr int64_t kBlockBytes = int64_t{2} << 20;
constexpr int64_t kColumnsPerSide = 5;

struct Operation {
  const char* name;
  int stream_field;
};

constexpr Operation kOperations[] = {
    {"Normalize", v1::StreamRequest::kNormalizeFieldNumber},
    {"Reduce", v1::StreamRequest::kReduceFieldNumber},
    {"ReduceByKey", v1::StreamRequest::kReduceByKeyFieldNumber},
    {"ArgMax", v1::StreamRequest::kArgMaxFieldNumber},
    {"Similarity", v1::StreamRequest::kSimilarityFieldNumber},
    {"Cluster", 0},
    {"ScoreFeatures", 0},
};

// Gaussian elements at the speed of memory: each is drawn from a table of 65,536.
class Noise {
 public:
  static absl::StatusOr<Noise> Make(v1::DataType dtype) {
    std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
    std::normal_distribution<double> gaussian;
    std::vector<double> table(1 << 16);
    for (double& value : table) {
      value = gaussian(random);
      if (dtype >= v1::DATA_TYPE_INT32) value = std::round(value * 20);
      if (dtype == v1::DATA_TYPE_UINT8) value += 128;
    }
    VR_ASSIGN_OR_RETURN(v1::Tensor converted, client::Convert(client::View(table), dtype));
    return Noise(std::move(converted));
  }

  v1::Tensor Matrix(int64_t rows, int64_t columns, uint64_t seed) const {
    v1::Tensor tensor = client::MakeTensor({.dtype = table_.dtype(), .shape = {rows, columns}});
    std::string& data = *tensor.mutable_data();
    const int size = client::ElementSize(table_.dtype());
    data.resize(rows * columns * size);
    if (size == 1) Fill<1>(data, seed);
    if (size == 2) Fill<2>(data, seed);
    if (size == 4) Fill<4>(data, seed);
    if (size == 8) Fill<8>(data, seed);
    return tensor;
  }

 private:
  explicit Noise(v1::Tensor table) : table_(std::move(table)) {}

  template <size_t kSize>
  void Fill(std::string& data, uint64_t seed) const {
    const char* table = table_.data().data();
    uint64_t state = std::mt19937_64(seed)();
    for (char *out = data.data(), *end = out + data.size(); out != end; out += kSize) {
      state = (state * 6364136223846793005U) + 1442695040888963407U;
      std::memcpy(out, table + ((state >> 48) * kSize), kSize);
    }
  }

  v1::Tensor table_;
};

v1::Tensor RandomIndices(int64_t rows, int64_t columns, int64_t bound, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<int32_t> indices(rows * columns);
  for (int32_t& index : indices) index = static_cast<int32_t>(random() % bound);
  return client::MakeTensor(indices, {rows, columns});
}

// The options, checked and parsed.
struct Plan {
  Operation operation{};
  v1::DataType dtype{};
  v1::Metric metric{};
  bool search = false;
  bool resident = false;
  int64_t input_rows = 0;  // of the input that may be resident
};

absl::StatusOr<Operation> ParseOperation(const std::string& text) {
  const std::string bare = absl::StrReplaceAll(text, {{"_", ""}, {"-", ""}});
  for (const Operation& operation : kOperations) {
    if (absl::AsciiStrToLower(bare) == absl::AsciiStrToLower(operation.name)) return operation;
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "--op is \"%s\"; choose normalize, reduce, reduce_by_key, argmax, similarity, cluster or "
      "score_features",
      text));
}

absl::Status CheckRange(const char* flag, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("--%s is %d; choose a value from %d to %d", flag, value, least, most));
}

absl::Status CheckSizes(const WorkloadOptions& options, const Plan& plan) {
  VR_RETURN_IF_ERROR(CheckRange("rows", options.rows, 1, 1 << 28));
  VR_RETURN_IF_ERROR(CheckRange("dim", options.dim, 1, 1 << 28));
  VR_RETURN_IF_ERROR(CheckRange("corpus_rows", options.corpus_rows, 1, 1 << 30));
  VR_RETURN_IF_ERROR(CheckRange("k", options.k, 0, 1 << 30));
  VR_RETURN_IF_ERROR(CheckRange("groups", options.groups, 1, 1 << 30));
  VR_RETURN_IF_ERROR(CheckRange("features", options.features, 1, 1 << 24));
  const int64_t input_bytes =
      plan.resident ? 0 : plan.input_rows * options.dim * client::ElementSize(plan.dtype);
  const int64_t bytes = input_bytes + (plan.search ? options.rows * options.dim * 4 : 0);
  if (bytes <= kMaxSentBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "each call would send %d bytes, past 1 GiB; send less or use --input=resident", bytes));
}

absl::StatusOr<Plan> MakePlan(const WorkloadOptions& options) {
  Plan plan;
  VR_ASSIGN_OR_RETURN(plan.operation, ParseOperation(options.op));
  if (!v1::DataType_Parse("DATA_TYPE_" + absl::AsciiStrToUpper(options.dtype), &plan.dtype) ||
      plan.dtype == v1::DATA_TYPE_UNSPECIFIED) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--dtype is \"%s\"; choose float32, float64, float16, bfloat16, int32, "
                        "int64, uint8 or int8",
                        options.dtype));
  }
  if (!v1::Metric_Parse("METRIC_" + absl::AsciiStrToUpper(options.metric), &plan.metric)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--metric is \"%s\"; choose cosine, dot, euclidean or squared_euclidean", options.metric));
  }
  if (options.input != "auto" && options.input != "sent" && options.input != "resident") {
    return absl::InvalidArgumentError(
        absl::StrFormat("--input is \"%s\"; choose auto, sent or resident", options.input));
  }
  const bool named = !options.tensor.empty() || !options.table.empty();
  if (options.input == "sent" && named) {
    return absl::InvalidArgumentError(
        "--tensor and --table name a resident input; leave out --input=sent");
  }
  if (!options.tensor.empty() && !options.table.empty()) {
    return absl::InvalidArgumentError("--tensor and --table are both set; choose one");
  }
  if (options.table.empty() && !(options.where_file.empty() && options.group_by.empty())) {
    return absl::InvalidArgumentError("--where_file and --group_by need --table");
  }
  plan.search = plan.operation.stream_field == v1::StreamRequest::kSimilarityFieldNumber;
  plan.resident = options.input == "resident" || named || (options.input == "auto" && plan.search);
  plan.input_rows = plan.search ? options.corpus_rows : options.rows;
  VR_RETURN_IF_ERROR(CheckSizes(options, plan));
  return plan;
}

absl::StatusOr<std::vector<v1::Condition>> ReadConditions(const std::string& path) {
  std::vector<v1::Condition> conditions;
  if (path.empty()) return conditions;
  std::ifstream file(path);
  std::string line;
  for (int number = 1; std::getline(file, line); ++number) {
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    const auto read = google::protobuf::util::JsonStringToMessage(line, &conditions.emplace_back());
    if (read.ok()) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("line %d of %s is no Condition: %s", number, path, read.ToString()));
  }
  if (!conditions.empty()) return conditions;
  return absl::InvalidArgumentError(
      absl::StrFormat("--where_file is \"%s\", which is missing or empty", path));
}

// `where` may be null.
std::string Serialize(const WorkloadOptions& options, const Plan& plan, v1::Tensor input,
                      const v1::Condition* where, const Noise& queries, uint64_t seed) {
  const auto finish = [&](auto& request, v1::Tensor* field) {
    *field = std::move(input);
    if (where != nullptr) *request.mutable_where() = *where;
    request.mutable_output()->set_raw(options.raw);
    return request.SerializeAsString();
  };
  const std::string name = plan.operation.name;
  if (name == "Normalize") {
    v1::NormalizeRequest request;
    return finish(request, request.mutable_input());
  }
  if (name == "Reduce") {
    v1::ReduceRequest request;
    return finish(request, request.mutable_input());
  }
  if (name == "ReduceByKey") {
    v1::ReduceByKeyRequest request;
    *request.mutable_keys() = RandomIndices(options.rows, 1, options.groups, seed);
    request.set_num_groups(options.groups);
    return finish(request, request.mutable_values());
  }
  if (name == "ArgMax") {
    v1::ArgMaxRequest request;
    request.set_k(options.k);
    return finish(request, request.mutable_input());
  }
  if (name == "Similarity") {
    v1::SimilarityRequest request;
    *request.mutable_queries() = queries.Matrix(options.rows, options.dim, ~seed);
    request.set_metric(plan.metric);
    request.set_top_k(options.k > 0 ? options.k : 10);
    request.set_group_by(options.group_by);
    return finish(request, request.mutable_corpus());
  }
  if (name == "Cluster") {
    v1::ClusterRequest request;
    request.set_metric(plan.metric);
    return finish(request, request.mutable_input());
  }
  v1::ScoreFeaturesRequest request;
  *request.mutable_high() = RandomIndices(options.features, kColumnsPerSide, options.dim, seed);
  *request.mutable_low() = RandomIndices(options.features, kColumnsPerSide, options.dim, ~seed);
  return finish(request, request.mutable_samples());
}

}  // namespace

absl::StatusOr<Workload> MakeWorkload(const WorkloadOptions& options) {
  VR_ASSIGN_OR_RETURN(const Plan plan, MakePlan(options));
  VR_ASSIGN_OR_RETURN(const Noise inputs, Noise::Make(plan.dtype));
  VR_ASSIGN_OR_RETURN(const Noise queries, Noise::Make(v1::DATA_TYPE_FLOAT32));
  Workload workload{.operation = plan.operation.name, .stream_field = plan.operation.stream_field};
  VR_ASSIGN_OR_RETURN(const auto conditions, ReadConditions(options.where_file));
  if (plan.resident && options.tensor.empty() && options.table.empty()) {
    workload.upload = absl::StrFormat("load-%08x", std::random_device()());
  }
  const std::string& name = workload.upload.empty() ? options.tensor : workload.upload;
  int64_t bytes = 0;
  for (int64_t i = 0;
       i < std::max(kMaxRequests, std::ssize(conditions)) && bytes < kMaxBytesOfRequests; ++i) {
    v1::Tensor input =
        plan.resident ? client::Resident(name) : inputs.Matrix(plan.input_rows, options.dim, i);
    if (!options.table.empty()) {
      input.set_table(options.table);
      input.set_column(options.column);
    }
    const v1::Condition* where = conditions.empty() ? nullptr : &conditions[i % conditions.size()];
    workload.requests.push_back(Serialize(options, plan, std::move(input), where, queries, i));
    bytes += std::ssize(workload.requests.back());
  }
  return workload;
}

absl::Status Upload(const WorkloadOptions& options, const Workload& workload,
                    const client::Client& client, const std::stop_token& stop) {
  VR_ASSIGN_OR_RETURN(const Plan plan, MakePlan(options));
  VR_ASSIGN_OR_RETURN(const Noise noise, Noise::Make(plan.dtype));
  const int64_t row_bytes = options.dim * client::ElementSize(plan.dtype);
  const int64_t step = std::max<int64_t>(kBlockBytes / row_bytes, 1);
  const auto block = [&](int64_t i) {
    return noise.Matrix(std::min(step, plan.input_rows - (i * step)), options.dim, i);
  };
  const client::PutOptions put = {.ttl = absl::Minutes(10),
                                  .call = {.timeout = absl::InfiniteDuration(), .stop = stop}};
  return client.PutBlocks(workload.upload, (plan.input_rows + step - 1) / step, block, put)
      .status();
}

}  // namespace vecreduce::load
