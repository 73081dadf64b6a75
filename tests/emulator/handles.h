#pragma once

#include <cstdint>
#include <map>
#include <utility>

namespace longleaf::emulator {

// Owns the objects behind one type of opaque handle. Handles are never reused, so a stale one is
// always noticed.
template <typename Handle, typename Object>
class Handles {
 public:
  Handle Add(Object object) {
    const auto handle = reinterpret_cast<Handle>(++last_);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  Object* Find(Handle handle) {
    const auto found = objects_.find(handle);
    return found == objects_.end() ? nullptr : &found->second;
  }

  bool Remove(Handle handle) { return objects_.erase(handle) == 1; }

  auto begin() { return objects_.begin(); }
  auto end() { return objects_.end(); }

 private:
  std::map<Handle, Object> objects_;
  uintptr_t last_ = 0x100;  // Past the toolkit's special handles.
};

}  // namespace longleaf::emulator
