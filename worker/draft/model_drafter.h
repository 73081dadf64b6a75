#pragma once

#include <memory>

#include "worker/draft/drafter.h"
#include "worker/rank/rank.h"

namespace longleaf {

// Drafts with the leader's smaller model, a level of the trees at a time. The rank and its
// membership outlive the drafter.
std::unique_ptr<Drafter> CreateModelDrafter(const Rank& leader, RankMembership& membership);

}  // namespace longleaf
