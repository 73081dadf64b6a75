// Devices, their limits, kernel launches and error reporting.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <map>
#include <string_view>
#include <utility>

#include "tests/emulator/grid.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/simt.h"
#include "tests/emulator/state.h"
#include "tests/emulator/streams.h"
#include "tests/emulator/tma.h"

namespace longleaf::emulator {
namespace {

// What cudaFuncSetAttribute has allowed, by device and kernel.
auto& smem_limits = *new std::map<std::pair<int, const void*>, size_t>;

int OptInSmemLimit() {
  switch (Global().settings.capability) {
    case 80:
    case 87:
      return 163 << 10;
    case 90:
    case 100:
      return 227 << 10;
    default:
      return (Global().settings.capability < 80 ? 64 : 99) << 10;
  }
}

cudaError_t CheckDevice(int device) {
  if (Global().settings.devices == 0) return cudaErrorNoDevice;
  return device >= 0 && device < Global().settings.devices ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaDeviceProp Properties() {
  const Settings& settings = Global().settings;
  cudaDeviceProp properties = {};
  std::snprintf(properties.name, sizeof properties.name, "Emulated GPU");
  properties.totalGlobalMem = settings.memory_mib << 20;
  properties.major = static_cast<int>(settings.capability / 10);
  properties.minor = static_cast<int>(settings.capability % 10);
  properties.multiProcessorCount = static_cast<int>(settings.multiprocessors);
  properties.warpSize = kLanes;
  properties.maxThreadsPerBlock = 1024;
  properties.sharedMemPerBlock = kDefaultSmemLimit;
  properties.sharedMemPerBlockOptin = OptInSmemLimit();
  properties.sharedMemPerMultiprocessor = OptInSmemLimit() + 1024;
  properties.canMapHostMemory = properties.unifiedAddressing = 1;
  properties.hostRegisterSupported = properties.canUseHostPointerForRegisteredMem = 1;
  return properties;
}

int Attribute(cudaDeviceAttr attribute) {
  if (attribute == cudaDevAttrHostNumaId) return 0;
  const cudaDeviceProp p = Properties();
  const std::map<cudaDeviceAttr, size_t> values = {
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrWarpSize, p.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
      {cudaDevAttrCanMapHostMemory, p.canMapHostMemory},
      {cudaDevAttrUnifiedAddressing, p.unifiedAddressing},
      {cudaDevAttrHostRegisterSupported, p.hostRegisterSupported},
      {cudaDevAttrCanUseHostPointerForRegisteredMem, p.canUseHostPointerForRegisteredMem}};
  if (!values.contains(attribute)) Fail("attribute " + std::to_string(attribute) + " is unknown");
  return static_cast<int>(values.at(attribute));
}

bool Within(dim3 extent, dim3 limit) {
  return extent.x - 1 < limit.x && extent.y - 1 < limit.y && extent.z - 1 < limit.z;
}

cudaError_t CheckShape(const void* kernel, const LaunchShape& shape) {
  if (Global().settings.capability < 80) return cudaErrorNoKernelImageForDevice;
  if (!Within(shape.grid, {0x7FFFFFFF, 65535, 65535}) || !Within(shape.block, {1024, 1024, 64}) ||
      shape.block.x * shape.block.y * shape.block.z > 1024) {
    return Refuse(cudaErrorInvalidConfiguration, "a grid or block is empty or too large");
  }
  if ((shape.dependent || shape.cluster > 1) && Global().settings.capability < 90) {
    return Refuse(cudaErrorInvalidValue, "clusters and dependent launches need capability 9.0");
  }
  if (shape.cluster - 1 >= Global().settings.max_cluster || shape.grid.x % shape.cluster != 0) {
    return Refuse(cudaErrorInvalidClusterSize,
                  "a cluster is too large, or does not divide its grid");
  }
  const auto limit = smem_limits.find({CurrentDevice(), kernel});
  if (shape.smem > (limit == smem_limits.end() ? kDefaultSmemLimit : limit->second)) {
    return Refuse(cudaErrorInvalidValue, "this much shared memory needs cudaFuncSetAttribute");
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t LaunchKernel(const void* kernel, const LaunchShape& shape,
                         std::initializer_list<const void*> pointers,
                         std::function<void()> thread) {
  return RuntimeCall([&] {
    if (const cudaError_t error = CheckShape(kernel, shape)) return error;
    for (const void* pointer : pointers) {
      if (pointer != nullptr && !Reachable(CurrentDevice(), pointer, 0)) {
        Fail("a kernel's argument points at memory that its device cannot reach");
      }
    }
    ++Global().counters[CurrentDevice()].kernel_launches;
    return EnqueueIssue(shape.stream,
                        [shape, thread = std::move(thread)] { return GridTask(shape, thread); });
  });
}

extern "C" {

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  return RuntimeCall([&] {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    if (value < 0 || value > OptInSmemLimit()) {
      return Refuse(cudaErrorInvalidValue, "more shared memory than this card has");
    }
    smem_limits[{CurrentDevice(), kernel}] = value;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* found) {
  if (std::string_view(symbol) != "cuTensorMapEncodeTiled") {
    Fail(std::string(symbol) + " is not emulated");
  }
  return RuntimeCall([&] {
    *function = reinterpret_cast<void*>(kEncodeTensorMap);
    if (found != nullptr) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return RuntimeCall([&] {
    *count = static_cast<int>(Global().settings.devices);
    return CheckDevice(0);
  });
}

cudaError_t cudaSetDevice(int device) {
  return RuntimeCall([&] {
    if (const cudaError_t error = CheckDevice(device)) return error;
    CurrentDevice() = device;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return RuntimeCall([&] {
    *device = CurrentDevice();
    return CheckDevice(0);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return RuntimeCall([&] {
    *properties = Properties();
    return CheckDevice(device);
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return RuntimeCall([&] {
    *value = Attribute(attribute);
    return CheckDevice(device);
  });
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CurrentSettings().driver ? CUDART_VERSION : 0;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return LastError(); }
cudaError_t cudaGetLastError() { return std::exchange(LastError(), cudaSuccess); }

const char* cudaGetErrorName(cudaError_t error) {
#define NAMED(code) {code, #code}
  static const auto& names =
      *new std::map<cudaError_t, const char*>{NAMED(cudaSuccess),
                                              NAMED(cudaErrorInvalidValue),
                                              NAMED(cudaErrorMemoryAllocation),
                                              NAMED(cudaErrorInvalidConfiguration),
                                              NAMED(cudaErrorInvalidClusterSize),
                                              NAMED(cudaErrorInvalidPitchValue),
                                              NAMED(cudaErrorInsufficientDriver),
                                              NAMED(cudaErrorNoDevice),
                                              NAMED(cudaErrorInvalidDevice),
                                              NAMED(cudaErrorNoKernelImageForDevice),
                                              NAMED(cudaErrorInvalidResourceHandle),
                                              NAMED(cudaErrorIllegalState),
                                              NAMED(cudaErrorNotReady),
                                              NAMED(cudaErrorHostMemoryAlreadyRegistered),
                                              NAMED(cudaErrorStreamCaptureUnsupported),
                                              NAMED(cudaErrorStreamCaptureInvalidated),
                                              NAMED(cudaErrorStreamCaptureMerge),
                                              NAMED(cudaErrorStreamCaptureUnmatched),
                                              NAMED(cudaErrorStreamCaptureUnjoined),
                                              NAMED(cudaErrorStreamCaptureIsolation),
                                              NAMED(cudaErrorStreamCaptureImplicit),
                                              NAMED(cudaErrorCapturedEvent),
                                              NAMED(cudaErrorStreamCaptureWrongThread)};
#undef NAMED
  return names.contains(error) ? names.at(error) : "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

}  // extern "C"
}  // namespace longleaf::emulator
