// Groups on a stand-in for NCCL that misbehaves as the real one may, and NCCL's settings.
#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <cstdlib>
#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "base/status.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/nccl_defaults.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/nccl_faults.h"
#include "tests/kernels/backends.h"
#include "tests/kernels/meeting.h"

namespace longleaf {
namespace {

using testing::HasSubstr;

// Two ranks, as if on separate hosts.
class NcclFaultTest : public testing::Test {
 protected:
  ~NcclFaultTest() override {
    faults_.stall_calls = false;
    faults_.stalled_polls = 0;
    EXPECT_EQ(emulator::CountCommunicators(), 0);
  }

  static std::unique_ptr<Backend> Open(int device) {
    return Must(CreateCudaBackend({.device = device, .cuda_kernels = CudaKernels::kPortable}));
  }

  GroupOptions Options(int rank) {
    GroupOptions options = meeting_.Options(rank, absl::Seconds(20));
    options.address = Cat("127.0.0.", rank + 1);
    return options;
  }

  static void OnBothRanks(const std::function<void(int rank)>& body) {
    const std::jthread follower(body, 1);
    body(0);
  }

  void RunGroup(const std::function<void(int rank, Bench&)>& body) {
    OnBothRanks([&](int rank) {
      Bench bench(Open(rank), Bench::kLimits, Options(rank));
      meeting_.Wait();
      body(rank, bench);
      meeting_.Wait();
    });
  }

  const absl::Status lost_ = absl::UnavailableError("lost the other rank");
  emulator::NcclFaults& faults_ = emulator::CurrentNcclFaults();
  Meeting meeting_{2};
};

TEST_F(NcclFaultTest, AnAbortThatBlocksHoldsNeitherItsCallerNorTheStep) {
  RunGroup([&](int rank, Bench& bench) {
    if (rank != 0) return;
    bench.group().AllReduce(bench.NewTensor(DType::kF32, 1, 16));
    faults_.block_aborts = true;
    auto step =
        std::async(std::launch::async, [&] { return bench.backend().Finish(bench.group()); });
    auto abort = std::async(std::launch::async, [&] {
      bench.group().Abort(lost_);
      bench.group().Abort(absl::UnavailableError("again"));
      return bench.group().status();
    });
    EXPECT_EQ(abort.wait_for(std::chrono::seconds(15)), std::future_status::ready);
    EXPECT_EQ(step.wait_for(std::chrono::seconds(15)), std::future_status::ready);
    EXPECT_EQ(emulator::CountCommunicators(), 2);
    faults_.block_aborts = false;
    EXPECT_EQ(abort.get(), lost_);
    EXPECT_EQ(step.get(), lost_);
  });
}

TEST_F(NcclFaultTest, AnAbortDuringACaptureLetsTheCallInProgressEnd) {
  RunGroup([&](int rank, Bench& bench) {
    const Tensor values = bench.NewTensor(DType::kF32, 1, 16);
    bench.backend().Replay(1, [&] { bench.group().AllReduce(values); });
    bench.Finish();
    meeting_.Wait();
    if (rank != 0) return;
    faults_.stall_calls = true;
    std::jthread control;
    bench.backend().Replay(1, [&] {
      control = std::jthread([&] {
        while (faults_.stalled_polls == 0) absl::SleepFor(absl::Milliseconds(1));
        bench.group().Abort(lost_);
        faults_.stall_calls = false;
      });
      bench.group().AllReduce(values);
      EXPECT_EQ(emulator::CountCommunicators(), 2);
      EXPECT_FALSE(faults_.stall_calls);
    });
    EXPECT_EQ(bench.backend().Finish(bench.group()), lost_);
  });
}

TEST_F(NcclFaultTest, ARankThatVanishesBeforeItReachesNcclEndsTheForming) {
  const std::unique_ptr<Backend> backend = Open(0);
  GroupOptions options = Options(0);
  options.exchange =
      [&, met = false](
          const std::string& message) mutable -> absl::StatusOr<std::vector<std::string>> {
    if (std::exchange(met, true)) return lost_;
    return std::vector{message, message.substr(0, 1)};
  };
  EXPECT_EQ(backend->Connect(options).status(), lost_);
}

TEST_F(NcclFaultTest, ARankThatVanishesDuringTheFirstOpsEndsTheForming) {
  faults_.stall_calls = true;
  OnBothRanks([&](int rank) {
    const std::unique_ptr<Backend> backend = Open(rank);
    GroupOptions options = Options(rank);
    options.exchange = [&, meet = options.exchange,
                        rounds = 0](const std::string& message) mutable {
      return ++rounds <= 3 ? meet(message) : lost_;
    };
    EXPECT_EQ(backend->Connect(options).status(), lost_);
  });
}

TEST_F(NcclFaultTest, OneRanksFailureToFormIsEveryRanks) {
  OnBothRanks([&](int rank) {
    const std::unique_ptr<Backend> backend = Open(rank);
    GroupOptions options = Options(rank);
    // Rank 1 gets an id that NCCL does not know.
    options.exchange = [rank, meet = options.exchange, met = false](std::string message) mutable {
      std::vector<std::string> all = Must(meet(std::move(message)));
      if (!std::exchange(met, true) && rank == 1) all[0].replace(1, 8, 8, 'x');
      return all;
    };
    const absl::Status status = backend->Connect(options).status();
    EXPECT_TRUE(absl::IsUnavailable(status)) << status;
    EXPECT_THAT(status.ToString(), HasSubstr(rank == 0 ? "rank 1 cannot join: NCCL failed forming"
                                                       : "NCCL failed forming"));
  });
}

TEST_F(NcclFaultTest, AGatherIsConnectedWhenTheGroupForms) {
  RunGroup([&](int rank, Bench& bench) {
    const Tensor whole = bench.NewTensor(DType::kF32, 1, 32);
    const int64_t allocations = emulator::ReadCounters(rank).allocations;
    bench.group().Gather(whole, std::vector<Range>{{0, 16}, {16, 32}});
    bench.Finish();
    EXPECT_EQ(emulator::ReadCounters(rank).allocations, allocations);
    EXPECT_NE(std::getenv("NCCL_RUNTIME_CONNECT"), nullptr);
  });
}

class NcclDefaultsTest : public testing::Test {
 protected:
  NcclDefaultsTest() { Unset(); }
  ~NcclDefaultsTest() override {
    Unset();
    SetNcclDefaults("127.0.0.1");
  }

  static void Unset() {
    for (const char* name : {"NCCL_RUNTIME_CONNECT", "NCCL_GRAPH_REGISTER", "NCCL_SOCKET_IFNAME"}) {
      unsetenv(name);
    }
  }
};

TEST_F(NcclDefaultsTest, LeaveTheUsersSettingsAlone) {
  setenv("NCCL_GRAPH_REGISTER", "1", /*replace=*/1);
  SetNcclDefaults("127.0.0.1");
  EXPECT_STREQ(std::getenv("NCCL_GRAPH_REGISTER"), "1");
  EXPECT_STREQ(std::getenv("NCCL_RUNTIME_CONNECT"), "0");
  EXPECT_EQ(std::getenv("NCCL_SOCKET_IFNAME"), nullptr);
  EXPECT_EQ(InterfaceOf("127.0.0.1"), "lo");
  EXPECT_EQ(InterfaceOf("localhost"), "lo");
  EXPECT_EQ(InterfaceOf("127.0.0.2"), "");
}

TEST_F(NcclDefaultsTest, NameTheInterfaceOfThisHostsAddress) {
  ifaddrs* interfaces = nullptr;
  ASSERT_EQ(getifaddrs(&interfaces), 0);
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(interfaces, freeifaddrs);
  for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
    const auto* address = reinterpret_cast<const sockaddr_in*>(each->ifa_addr);
    if (address == nullptr || address->sin_family != AF_INET) continue;
    if ((each->ifa_flags & IFF_LOOPBACK) != 0) continue;
    SetNcclDefaults(inet_ntoa(address->sin_addr));
    EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), Cat("=", each->ifa_name).c_str());
    return;
  }
  GTEST_SKIP() << "DID NOT RUN: this host has only a loopback interface";
}

}  // namespace
}  // namespace longleaf
