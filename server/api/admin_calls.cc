// What AdminService's calls do. They alone look beyond their caller's namespace.
#include <algorithm>
#include <memory>

#include "base/status_macros.h"
#include "server/api/session.h"
#include "server/store/namespaces.h"
#include "server/table/tables.h"
#include "vecreduce/v1/admin.pb.h"

namespace vecreduce::api {
namespace {

int64_t CountNotDurable(store::Namespaces& namespaces) {
  int64_t count = 0;
  for (store::Store* store : namespaces.All()) {
    count += std::ranges::count(store->List(), false, &store::TensorInfo::persistent);
    count += std::ranges::count(store->tables().List({}), false, &table::Info::persistent);
  }
  return count;
}

class Backup final : public Session {
 public:
  explicit Backup(const SessionContext& context)
      : namespaces_(context.store.shared()),
        block_bytes_(
            std::clamp<int64_t>(context.max_reply_bytes - kBlockOverhead, 1, kBlockBytes)) {}

  absl::Status Take(const google::protobuf::Message& /*request*/) override {
    store::Database* const database = namespaces_.database();
    if (database == nullptr) {
      return absl::FailedPreconditionError(
          "the server keeps no data folder, so nothing on it is durable and there is nothing to "
          "back up; start it with --data_dir, and without --in_memory");
    }
    VR_ASSIGN_OR_RETURN(backup_, database->BeginBackup());
    left_out_ = CountNotDurable(namespaces_);
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Reply(google::protobuf::Message& message) override {
    auto& response = static_cast<v1::BackupResponse&>(message);
    VR_ASSIGN_OR_RETURN(*response.mutable_file(),
                        backup_->Next(block_bytes_, *response.mutable_data()));
    response.set_total_bytes(backup_->total_bytes());
    response.set_left_out(left_out_);
    sent_bytes_ += std::ssize(response.data());
    return sent_bytes_ < response.total_bytes();
  }

 private:
  store::Namespaces& namespaces_;
  const int64_t block_bytes_;
  std::unique_ptr<store::Backup> backup_;
  int64_t left_out_ = 0;
  int64_t sent_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Session> OpenBackup(const SessionContext& context) {
  return std::make_unique<Backup>(context);
}

}  // namespace vecreduce::api
