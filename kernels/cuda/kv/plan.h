// How a step's attention is cut into tasks. The plan is made on the device, once for all layers.
//
// A row's keys fall into parts: with a selector the sinks and the unsealed rest, then the splits
// that its window touches. Its result is its parts' partials, joined in order. Either one task
// goes through them all, or each part has a task and a later kernel joins; the bits are the same.
#pragma once

#include "kernels/cuda/kv/store.h"

namespace longleaf::cuda_kv {

// Splits lie at fixed positions. They hold 256 keys up to position 2,048 and double each time the
// position quadruples, until it has passed the window: a million keys make about 250.
class Splits {
 public:
  LONGLEAF_SHARED explicit Splits(const AttentionRule& rule) : window_(rule.window) {}

  LONGLEAF_SHARED int Containing(int position) const {
    Level level;
    while (Ends(level) && position >= level.end) level = level.Next();
    return level.first_split + (position - level.begin) / level.keys;
  }
  LONGLEAF_SHARED Range Keys(int split) const {
    Level level;
    while (Ends(level) && split >= level.Next().first_split) level = level.Next();
    const int begin = level.begin + (split - level.first_split) * level.keys;
    return {begin, begin + level.keys};
  }

 private:
  // Splits of one size.
  struct Level {
    int first_split = 0;
    int keys = 256;
    int begin = 0;
    int end = 2048;

    LONGLEAF_SHARED Level Next() const {
      return {first_split + (end - begin) / keys, 2 * keys, end, 4 * end};
    }
  };

  LONGLEAF_SHARED bool Ends(const Level& level) const {
    return level.end < 1 << 28 && (window_ == 0 || level.end < window_);
  }

  int window_;
};

// An index has neither sinks nor an unsealed rest.
LONGLEAF_SHARED inline int FarParts(const AttentionRule& rule) { return rule.summarizes() ? 2 : 0; }

// Where an index's only local block lies within a split, every row's keys are one part.
LONGLEAF_SHARED inline bool NeverSpreads(const AttentionRule& rule) {
  return rule.indexed() && rule.window == rule.block &&
         Splits(rule).Keys(0).size() % rule.block == 0;
}

// Short segments go to tasks of up to 64 members, and long ones to tasks of up to 128.
LONGLEAF_SHARED constexpr int TaskMembers(bool wide) { return wide ? 128 : 64; }

// What all rows of a segment share. Row r's partial of part p has slot `first_slot + r * parts +
// p`.
struct SegmentPlan {
  int first_split = 0;
  int parts = 0;
  int first_slot = 0;
  bool spread = false;  // Whether each part has its own tasks.
};

// A block's work on one KV head.
struct Task {
  SegmentPlan plan;
  Range members;
  Range parts;
  int lowest = 0;  // Among its rows' positions.
  int highest = 0;
  int first_entry = 0;
  int committed = 0;
  uint64_t ancestors = 0;  // 0 if every key that it reads lies at its position.
};

struct PlanCounters {
  int slots = 0;
  int tasks[2] = {};       // Narrow and wide, here and below.
  unsigned taken[2] = {};  // By the blocks of the layer that is running; 0 between layers.
};

struct Plan {
  PlanCounters* counters = nullptr;
  SegmentPlan* segments = nullptr;
  Task* tasks[2] = {};
  int slots = 0;  // That the scratch has room for. A slot has a partial for each query head.
  int max_heads = 0;
};

// The most tasks of one width that a plan can have.
inline int64_t MaxTasks(int slots, int rows, int group_heads) {
  return (int64_t{slots} + rows) * CeilDiv(group_heads, TaskMembers(false));
}

cudaError_t MakePlan(Queue queue, const Store& store, const Plan& plan, const Batch& batch);

}  // namespace longleaf::cuda_kv
