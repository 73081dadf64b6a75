#include "tests/emulator/state.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace longleaf::emulator {
namespace {

template <typename T>
void ReadVariable(const std::string& field, T& setting) {
  const std::string name = "LONGLEAF_EMULATOR_" + field;
  const char* text = std::getenv(name.c_str());
  if (text == nullptr) return;
  const char* end = text + std::strlen(text);
  int64_t value = 0;
  const auto parsed = std::from_chars(text, end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || value < 0) {
    Fail(name + " must be a whole number, not '" + text + "'");
  }
  setting = static_cast<T>(value);
}

Settings SettingsFromEnvironment() {
  Settings settings;
  ReadVariable("SEED", settings.seed);
  ReadVariable("DEVICES", settings.devices);
  ReadVariable("MEMORY_MIB", settings.memory_mib);
  ReadVariable("CAPABILITY", settings.capability);
  ReadVariable("MULTIPROCESSORS", settings.multiprocessors);
  ReadVariable("MAX_CLUSTER", settings.max_cluster);
  ReadVariable("HANG_MS", settings.hang_ms);
  ReadVariable("DRIVER", settings.driver);
  ReadVariable("PROTECT", settings.protect);
  ReadVariable("FAULTY_WGMMA", settings.faulty_wgmma);
  return settings;
}

void Apply(const Settings& settings, State& state) {
  if (settings.devices > kMaxDevices) Fail("at most " + std::to_string(kMaxDevices) + " devices");
  const std::lock_guard lock(state.mutex);
  state.settings = settings;
  state.random.seed(settings.seed);
}

}  // namespace

State& Global() {
  // Never destroyed, like all state here: static destructors may still free device memory.
  static State& state = *[] {
    auto* fresh = new State;
    Apply(SettingsFromEnvironment(), *fresh);
    return fresh;
  }();
  return state;
}

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

cudaError_t& LastError() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

void Explain(const std::string& why) { std::fprintf(stderr, "CUDA emulator: %s\n", why.c_str()); }

void Fail(const std::string& why) {
  Explain(why);
  std::abort();
}

Settings CurrentSettings() {
  const std::lock_guard lock(Global().mutex);
  return Global().settings;
}

ScopedSettings::ScopedSettings(const Settings& settings) : previous_(CurrentSettings()) {
  Apply(settings, Global());
}

ScopedSettings::~ScopedSettings() { Apply(previous_, Global()); }

Counters ReadCounters(int device) {
  const std::lock_guard lock(Global().mutex);
  return Global().counters[device];
}

}  // namespace longleaf::emulator
