// Libraries loaded on first use, so that the binary starts quickly, and without them.
#pragma once

#include <dlfcn.h>

#include <string>
#include <utility>

#include "base/status.h"

// A member that points to the function of the same name, in a struct with a member `library`.
#define LONGLEAF_IMPORT(name) decltype(&::name) name = library.Find<decltype(::name)>(#name)

namespace longleaf {

// Never unloaded: NVIDIA's libraries leave threads and exit handlers behind.
class SharedLibrary {
 public:
  SharedLibrary(const std::string& name, std::string cure)
      : cure_(std::move(cure)), handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) Fail();
  }

  template <class Function>
  Function* Find(const char* name) {
    if (!status_.ok()) return nullptr;
    void* address = dlsym(handle_, name);
    if (address == nullptr) Fail();
    return reinterpret_cast<Function*>(address);
  }

  // Whether the library and all the functions were found.
  const absl::Status& status() const { return status_; }

 private:
  void Fail() { status_ = absl::FailedPreconditionError(Cat(dlerror(), "; ", cure_)); }

  std::string cure_;
  void* handle_;
  absl::Status status_;
};

}  // namespace longleaf
