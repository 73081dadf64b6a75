// bench/gpu/timeline.cc, against a stand-in for CUPTI that hands over its records when flushed.
#include <cupti.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

namespace {

CUpti_BuffersCallbackRequestFunc give_buffer = nullptr;
CUpti_BuffersCallbackCompleteFunc take_buffer = nullptr;
std::atomic<int> enabled_kinds = 0;
std::vector<CUpti_Activity*> records;

template <class Record>
Record* Add(Record& record, CUpti_ActivityKind kind, uint64_t start, uint64_t end) {
  record.kind = kind;
  record.start = start;
  record.end = end;
  records.insert(records.begin(), reinterpret_cast<CUpti_Activity*>(&record));
  return &record;
}

void AwaitFile(const std::string& path) {
  while (!std::filesystem::exists(path)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace

extern "C" int InitializeInjection();

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc funcBufferRequested,
                                           CUpti_BuffersCallbackCompleteFunc funcBufferCompleted) {
  give_buffer = funcBufferRequested;
  take_buffer = funcBufferCompleted;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind /*kind*/) {
  ++enabled_kinds;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind /*kind*/) {
  --enabled_kinds;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t /*flag*/) {
  uint8_t* buffer = nullptr;
  size_t bytes = 0;
  size_t max_records = 0;
  give_buffer(&buffer, &bytes, &max_records);
  take_buffer(nullptr, 0, buffer, bytes, bytes);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* /*buffer*/, size_t /*validBufferSizeBytes*/,
                                       CUpti_Activity** record) {
  if (records.empty()) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = records.back();
  records.pop_back();
  return CUPTI_SUCCESS;
}

TEST(Timeline, TracesOnRequestAndKeepsEveryNanosecond) {
  const std::string path = testing::TempDir() + "timeline-" + std::to_string(getpid());
  setenv("TIMELINE", path.c_str(), 1);
  ASSERT_EQ(InitializeInjection(), 1);

  constexpr uint64_t kNow = 1'700'000'000'000'000'001;
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(enabled_kinds, 0);
    // CUDA 13 writes these versions of the structs.
    CUpti_ActivityKernel10 kernels[2]{};
    CUpti_ActivityMemcpy6 copy{};
    CUpti_ActivityMemset4 fill{};
    Add(kernels[0], CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kNow, kNow + 5)->name = "_Z5EmbedPi";
    Add(copy, CUPTI_ACTIVITY_KIND_MEMCPY, kNow - 3, kNow - 1);
    Add(fill, CUPTI_ACTIVITY_KIND_MEMSET, kNow + 6, kNow + 7);
    Add(kernels[1], CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kNow + 8, 0)->name = "unfinished";

    std::ofstream(path + ".on").close();
    AwaitFile(path + ".partial");
    EXPECT_EQ(enabled_kinds, 3);
    std::filesystem::remove(path + ".on");
    AwaitFile(path);
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    EXPECT_EQ(text.str(), "0\t5\tEmbed(int*)\n-3\t-1\tcopies\n6\t7\tfills\n");
    std::filesystem::remove(path);
  }
}
