#include <vecreduce/client.h>

#include <iostream>
#include <vector>

namespace vr = vecreduce::client;

absl::Status Run(const std::string& address) {
  const auto client = vr::Client::Connect(address, {.timeout = absl::Seconds(10)});
  if (!client.ok()) return client.status();

  const std::vector<float> docs = {1, 0, 0, 1, 3, 4};
  const auto put = client->Put("docs", vr::View(docs, {3, 2}));
  if (!put.ok()) return put.status();

  const auto reply = client->Search(vr::MakeTensor({6.0F, 8.0F}), vr::Resident("docs"), 2);
  if (!reply.ok()) return reply.status();
  for (int i = 0; i < reply->indices().ints_size(); ++i) {
    std::cout << "row " << reply->indices().ints(i) << ": " << reply->scores().floats(i) << "\n";
  }
  return absl::OkStatus();
}

int main(int argc, char** argv) {
  const absl::Status status = Run(argc > 1 ? argv[1] : "localhost:50051");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
