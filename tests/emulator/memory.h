// Device and pinned memory. Device memory starts as NaNs, lies between guard pages, and faults
// unless its device is the open one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace longleaf::emulator {

inline constexpr int kPoison = 0xFF;  // NaN in every float format, and -1 as an integer.
inline constexpr size_t kGuardBytes = 64 << 10;

inline uintptr_t Address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
inline size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

char* ReserveAddresses(size_t bytes);
void Protect(void* start, size_t bytes, int access);

// Makes this device's memory, and no other's, accessible. kHost closes them all.
void OpenDevice(int device);

// The device that holds `pointer`, kHost for pinned memory, or nothing for pageable memory.
std::optional<int> OwnerOf(const void* pointer);

// Whether the bytes lie inside one allocation, pinned or on `device`.
bool Reachable(int device, const void* pointer, size_t bytes);

}  // namespace longleaf::emulator
