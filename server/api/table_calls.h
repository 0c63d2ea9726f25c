// What TableService's calls do, apart from any transport and from who may make them.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/api/session.h"
#include "vecreduce/v1/table.pb.h"

namespace vecreduce::api {

// table_writes.cc. Until the reply, or if that fails, the table stays as it was.
std::unique_ptr<Session> OpenUpsert(const SessionContext& context);
std::unique_ptr<Session> OpenUpdate(const SessionContext& context);
absl::StatusOr<v1::DeleteRowsResponse> DeleteRows(const v1::DeleteRowsRequest& request,
                                                  const SessionContext& context);
absl::StatusOr<v1::DropTableResponse> DropTable(const v1::DropTableRequest& request,
                                                const SessionContext& context);
absl::StatusOr<v1::ListTablesResponse> ListTables(const v1::ListTablesRequest& request,
                                                  const SessionContext& context);

// table_reads.cc. GetRows reads the version that was current at its request, however slowly.
std::unique_ptr<Session> OpenGetRows(const SessionContext& context);
absl::StatusOr<v1::CountRowsResponse> CountRows(const v1::CountRowsRequest& request,
                                                const SessionContext& context);

}  // namespace vecreduce::api
