#include "tests/support/server_process.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

#include "gtest/gtest.h"
#include "tests/support/test_server.h"

namespace vecreduce::test {
namespace {

std::string Contents(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

pid_t Spawn(std::vector<std::string> command, const std::string& output_path) {
  std::vector<char*> argv;
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  const int output = open(output_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // a test that crashes leaves no server behind
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execv(argv[0], argv.data());
    _exit(127);
  }
  close(output);
  return pid;
}

}  // namespace

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

int ConnectToLoopback(const std::string& address) {
  const auto port = static_cast<uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  const sockaddr_in peer{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(socket, reinterpret_cast<const sockaddr*>(&peer), sizeof peer) == 0) return socket;
  close(socket);
  return -1;
}

ServerProcess::ServerProcess(const std::vector<std::string>& flags, const std::string& program) {
  std::vector<std::string> command = {
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / program,
      "--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--rpc_threads=2",
      "--backend=" + TestServer::DefaultOptions().backend};
  if (std::ranges::none_of(flags, [](auto& flag) { return flag.starts_with("--data_dir"); })) {
    command.emplace_back("--in_memory");
  }
  command.insert(command.end(), flags.begin(), flags.end());
  pid_ = Spawn(command, folder_.PathOf("output"));
  EXPECT_TRUE(Eventually([this] { return !address().empty() || !Running(); }));
}

ServerProcess::~ServerProcess() {
  Signal(SIGKILL);
  Wait();
  if (testing::Test::HasFailure()) std::cerr << "The server wrote:\n" << output();
}

std::string ServerProcess::address(const std::string& flag) const {
  const std::string text = output();
  const std::string key = " " + flag + "=";
  const size_t found = text.find(key, text.find("ready:"));
  if (found == std::string::npos) return "";
  const size_t begin = found + key.size();
  return text.substr(begin, text.find(' ', begin) - begin);
}

std::string ServerProcess::output() const { return folder_.Read("output"); }

double ServerProcess::Metric(const std::string& name, const std::string& labels) const {
  const int socket = ConnectToLoopback(address("metrics_listen"));
  const std::string request = "GET /metrics HTTP/1.0\r\n\r\n";
  EXPECT_EQ(send(socket, request.data(), request.size(), MSG_NOSIGNAL), std::ssize(request));
  std::string text;
  std::array<char, 16384> block{};
  for (ssize_t count = 0; (count = read(socket, block.data(), block.size())) > 0;) {
    text.append(block.data(), count);
  }
  close(socket);
  EXPECT_NE(text.find(name), std::string::npos) << "no metric " << name;
  return MetricIn(text, name, labels);
}

int64_t ServerProcess::PeakMemoryBytes() const {
  const std::string status = Contents("/proc/" + std::to_string(pid_) + "/status");
  const std::string key = "VmHWM:";
  return std::stoll(status.substr(status.find(key) + key.size())) << 10;
}

void ServerProcess::Signal(int signal) const {
  if (pid_ > 0) kill(pid_, signal);
}

bool ServerProcess::Running() {
  if (pid_ > 0 && waitpid(pid_, &status_, WNOHANG) == pid_) pid_ = 0;
  return pid_ > 0;
}

int ServerProcess::Wait() {
  if (!Eventually([this] { return !Running(); })) {
    ADD_FAILURE() << "the server has not exited";
    return -SIGKILL;
  }
  return WIFEXITED(status_) ? WEXITSTATUS(status_) : -WTERMSIG(status_);
}

int ServerProcess::Stop() {
  Signal(SIGTERM);
  return Wait();
}

}  // namespace vecreduce::test
