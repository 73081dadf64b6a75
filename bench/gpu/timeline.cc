// Lists when each kernel, copy and fill of a CUDA program ran, those inside graphs included. The
// driver loads this library if CUDA_INJECTION64_PATH names it. Files steer it:
//
//   $TIMELINE.on       Create it to start tracing, and remove it to stop.
//   $TIMELINE.partial  Exists while tracing.
//   $TIMELINE          Appears after that. A line has a start and an end in nanoseconds, and a
//   name.
#include <cupti.h>
#include <cxxabi.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace longleaf {
namespace {

constexpr size_t kBufferBytes = 8 << 20;
constexpr CUpti_ActivityKind kKinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                         CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET};

struct Output {
  std::mutex mutex;
  std::ofstream file;
  // Times count from the first record, so that a reader's doubles hold them exactly.
  std::optional<uint64_t> origin;
};

// Never destroyed, since CUPTI's threads and ours run until the process is gone.
Output& output = *new Output;

void Check(CUptiResult result, const char* what) {
  if (result != CUPTI_SUCCESS)
    std::cerr << "timeline: CUPTI error " << result << " in " << what << '\n';
}

void Write(uint64_t start, uint64_t end, const char* name) {
  if (start == 0 || end == 0) return;  // Still running when tracing stopped.
  if (!output.origin) output.origin = start;
  output.file << static_cast<int64_t>(start - *output.origin) << '\t'
              << static_cast<int64_t>(end - *output.origin) << '\t' << name << '\n';
}

// Later versions of these structs only add fields.
void Write(const CUpti_Activity* record) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel9*>(record);
    char* name = abi::__cxa_demangle(kernel->name, nullptr, nullptr, nullptr);
    Write(kernel->start, kernel->end, name != nullptr ? name : kernel->name);
    std::free(name);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const auto* copy = reinterpret_cast<const CUpti_ActivityMemcpy5*>(record);
    Write(copy->start, copy->end, "copies");
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const auto* fill = reinterpret_cast<const CUpti_ActivityMemset4*>(record);
    Write(fill->start, fill->end, "fills");
  }
}

void GiveBuffer(uint8_t** buffer, size_t* bytes, size_t* max_records) {
  *buffer = new uint8_t[kBufferBytes];
  *bytes = kBufferBytes;
  *max_records = 0;
}

void TakeBuffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/,
                size_t used) {
  const std::lock_guard lock(output.mutex);
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) Write(record);
  delete[] buffer;
}

void AwaitFile(const std::string& path, bool exists) {
  while (std::filesystem::exists(path) != exists) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

[[noreturn]] void TraceOnRequest(const std::string& path) {
  while (true) {
    AwaitFile(path + ".on", true);
    for (const CUpti_ActivityKind kind : kKinds) Check(cuptiActivityEnable(kind), "starting");
    {
      const std::lock_guard lock(output.mutex);
      output.file.open(path + ".partial");
    }
    AwaitFile(path + ".on", false);
    Check(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "flushing");
    for (const CUpti_ActivityKind kind : kKinds) Check(cuptiActivityDisable(kind), "stopping");
    const std::lock_guard lock(output.mutex);
    output.file.close();
    std::filesystem::rename(path + ".partial", path);
  }
}

}  // namespace

// The driver calls this as CUDA starts.
extern "C" int InitializeInjection() {
  const char* path = std::getenv("TIMELINE");
  if (path == nullptr) {
    std::cerr << "timeline: set TIMELINE to the file to write\n";
    return 0;
  }
  Check(cuptiActivityRegisterCallbacks(GiveBuffer, TakeBuffer), "registering");
  std::thread(TraceOnRequest, std::string(path)).detach();
  return 1;
}

}  // namespace longleaf
