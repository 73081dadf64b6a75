// What a rank reads from outside, a checkpoint or a step plan, is refused or stays within bounds.
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/check.h"
#include "worker/model/safetensors.h"
#include "worker/rank/step_plan.h"

namespace longleaf {
namespace {

void CheckFile(std::string_view text) {
  const std::span<const std::byte> file = std::as_bytes(std::span(text));
  const auto tensors = ParseSafetensors(file);
  if (!tensors.ok()) return;
  for (const auto& [name, tensor] : *tensors) {
    LONGLEAF_CHECK(tensor.bytes.size() <= file.size() && tensor.bytes.data() >= file.data());
    LONGLEAF_CHECK(tensor.bytes.data() + tensor.bytes.size() <= file.data() + file.size());
    for (const int64_t size : tensor.shape) LONGLEAF_CHECK(size >= 0);
  }
}

// Few mutations would keep a header's stated length right.
std::string WithHeader(std::string_view header) {
  const uint64_t length = header.size();
  std::string file(reinterpret_cast<const char*>(&length), sizeof(length));
  return file.append(header).append(64, '\0');
}

void CheckStep(std::string_view bytes) {
  const absl::StatusOr<StepPlan> plan = DecodePlan(bytes);
  if (!plan.ok()) return;
  LONGLEAF_CHECK(EncodePlan(*plan) == bytes);

  const AttentionRule rule{.block = 16};
  const Setup setup{.max_context = 256, .step_tokens = 64, .rules = {rule}};
  const MemoryPlan memory{.pools = {{rule, 8, 8}}, .page_ids = 16, .max_running = 4};
  const StepPlan last{.segments = {{.rows = 20, .committed = 30}}};
  if (!CheckPlan(*plan, last, setup, memory).ok()) return;
  LONGLEAF_CHECK(plan->RowCount() >= 0 && plan->RowCount() <= setup.step_tokens);
  for (const Segment& segment : plan->segments) {
    const int last_page = (segment.committed + segment.rows - 1) / rule.block;
    LONGLEAF_CHECK(segment.first_entry + last_page < plan->table_entries);
  }
  for (const PageTableEdit& edit : plan->pools[0].table_edits) {
    LONGLEAF_CHECK(edit.entry < plan->table_entries && edit.page.id < memory.page_ids);
  }
}

}  // namespace
}  // namespace longleaf

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  longleaf::CheckFile(bytes);
  longleaf::CheckFile(longleaf::WithHeader(bytes));
  longleaf::CheckStep(bytes);
  return 0;
}
