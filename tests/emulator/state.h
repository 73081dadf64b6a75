// State that the emulator's parts share. One lock guards all of it, running kernels included:
// every entry point takes the lock, and internal functions expect it to be held.
#pragma once

#include <driver_types.h>

#include <mutex>
#include <random>
#include <string>

#include "tests/emulator/emulator.h"

namespace longleaf::emulator {

inline constexpr int kMaxDevices = 16;
inline constexpr int kHost = -1;  // In place of a device's number.
inline constexpr int kDefaultSmemLimit = 48 << 10;

struct State {
  std::mutex mutex;
  Settings settings;
  Counters counters[kMaxDevices];
  std::mt19937_64 random;
};

State& Global();

// Both belong to the calling thread.
int& CurrentDevice();
cudaError_t& LastError();

// Stops the process, for a bug to which a GPU would answer with a hang or with garbage.
[[noreturn]] void Fail(const std::string& why);

void Explain(const std::string& why);

// For a misuse that the real library reports: says why on stderr and returns `code`.
template <typename Code>
Code Refuse(Code code, const std::string& why) {
  Explain(why);
  return code;
}

// Runs the body of a runtime call under the lock, and records its error.
template <typename Body>
cudaError_t RuntimeCall(Body body) {
  const std::lock_guard lock(Global().mutex);
  const cudaError_t error = Global().settings.driver ? body() : cudaErrorInsufficientDriver;
  if (error != cudaSuccess && error != cudaErrorNotReady) LastError() = error;
  return error;
}

}  // namespace longleaf::emulator
